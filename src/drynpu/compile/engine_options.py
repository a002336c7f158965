"""`CompilerConfig` of `torchair` and of `npugraph_ex`. A misspelt option or value is refused, as on the card.

But for the custom passes, the options tune the graph engine or ask for its dumps: none changes a value here.
"""

from __future__ import annotations

from typing import Any

Table = dict[str, Any]  # an option's default, or a tuple of its choices with the default first, or a group's table


def _off(names: str) -> Table:
    return dict.fromkeys(names.split(), (False, True))


def _on(names: str) -> Table:
    return dict.fromkeys(names.split(), (True, False))


def _unset(names: str) -> Table:
    return dict.fromkeys(names.split())


_PASSES = _unset("post_grad_custom_pre_pass post_grad_custom_post_pass")
_STAGES = ("optimized", "original")
_NPUGRAPH_EX = {
    **_PASSES,
    **_on("reuse_graph_pool_in_same_fx clone_input remove_noop_ops remove_cat_ops inplace_pass input_inplace_pass"),
    **_on("pattern_fusion_pass"),
    **_off("force_eager clone_output disable_static_kernel_compile_cache static_kernel_compile frozen_parameter"),
    **_off("dump_tensor_data super_kernel_optimize deadlock_check force_recapture record_statistics_debug_info"),
    **_off("unsafe_skip_npugraph_capture_validation"),
    **_unset("use_graph_pool _vllm_aclnn_static_kernel_sym_range super_kernel_optimize_options"),
    **_unset("super_kernel_debug_options"),
    "capture_limit": 64,
    "data_dump_stage": _STAGES,
    "data_dump_dir": "./",
    "_vllm_aclnn_static_kernel_sym_index": 0,
    "capture_error_mode": ("global", "thread_local", "relaxed"),
    "mode": ("npugraph_ex",),
}
_TORCHAIR = {
    **_PASSES,
    "mode": ("max-autotune", "reduce-overhead", "npugraph_ex"),
    "debug": {
        **_off("run_eagerly deadlock_check"),
        "graph_dump": {"type": (None, "txt", "pbtxt", "py"), **_unset("path _path")},
        "data_dump": {"type": (None, "npy"), **_unset("filter path _path")},
        "fx_summary": {"type": (None, "csv"), **_on("skip_compile"), **_unset("_path")},
        "aclgraph": {
            **_off("disable_reinplace_inplaceable_ops_pass disable_reinplace_input_mutated_ops_pass"),
            **_off("disable_mempool_reuse_in_same_fx enable_output_clone"),
            **_on("clone_input remove_cat_ops"),
            "static_capture_size_limit": 64,
        },
    },
    "aoe_config": {"aoe_mode": (None, "2"), "work_path": "./", "aoe_config_file": None},
    "export": {
        **_off("export_mode"),
        **_unset("export_name weight_name inputs_name"),
        "export_path_dir": "./",
        "experimental": _off("enable_record_nn_module_stack auto_atc_config_generated enable_lite_export"),
    },
    "dump_config": {
        **_off("enable_dump quant_dumpable"),
        **{"dump_path": "./", "dump_step": "", "dump_layer": "", "dump_config_path": None},
        **{"dump_mode": ("all", "input", "output"), "dump_data": ("tensor", "stats"), "data_dump_stage": _STAGES},
    },
    "fusion_config": _unset("fusion_switch_file"),
    "experimental_config": {
        **_off("cc_parallel_enable memory_efficiency frozen_parameter npu_fx_pass aot_config_enable_joint_graph"),
        **_off("enable_ref_data tiling_schedule_optimize"),
        **_on("keep_inference_input_mutations enable_view_optimize remove_noop_ops pattern_fusion_pass"),
        **{"static_model_ops_lower_limit": None, "jit_compile": ("auto",), "aot_config_output_loss_index": 0},
        "topology_sorting_strategy": ("DFS", "BFS", "RDFS", "StableRDFS"),
        "aclgraph": {
            **_off("_aclnn_static_shape_kernel _super_kernel_optimize"),
            **_unset("_aclnn_static_shape_kernel_build_dir _aclnn_static_shape_kernel_sym_value_range"),
            **_unset("_super_kernel_optimize_options _super_kernel_debug_options"),
            "_aclnn_static_shape_kernel_sym_index": 0,
        },
    },
    "inference_config": {"dynamic_gears_merge_policy": ("zip", "product")},
    "ge_config": {
        **_off("enable_single_stream"),
        **_unset("aicore_num optimization_switch multistream_parallel_mode"),
        **dict.fromkeys(("oo_constant_folding", "oo_dead_code_elimination"), (None, True, False)),
        **{"oo_level": ("O3", "O1"), "export_compile_stat": ("2", "0", "1")},
    },
    "aclgraph_config": _unset("use_custom_pool"),
    "npugraphex_config": {},
}


class Option:
    def __init__(self, described: Any) -> None:
        self.choices = described if isinstance(described, tuple) else None
        self.value = described if self.choices is None else described[0]

    def __bool__(self) -> bool:
        return bool(self.value)


class Group:
    def __init__(self, table: Table) -> None:
        vars(self).update({name: (Group if isinstance(each, dict) else Option)(each) for name, each in table.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            raise ValueError(f"{type(self).__name__} has no option {name}, all options {list(vars(self))}")
        option = vars(self)[name]
        if isinstance(option, Group):
            vars(self)[name] = value
        elif option.choices is None or value in option.choices:
            option.value = value
        else:
            raise ValueError(f"Value {value!r} of {name} is not in optional list {list(option.choices)}.")


class TorchairConfig(Group):
    def __init__(self) -> None:
        super().__init__(_TORCHAIR)


class NpugraphExConfig(Group):
    def __init__(self) -> None:
        super().__init__(_NPUGRAPH_EX)


def _process_kwargs_options(config: Group, kwargs: dict[str, Any]) -> None:
    """Takes the `options` of `torch.compile`."""
    for name, value in (kwargs.get("options") or {}).items():
        if name not in vars(config):
            raise ValueError(f"Invalid option '{name}'. Supported attributes are: {list(vars(config))}")
        setattr(config, name, value)
