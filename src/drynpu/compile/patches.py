"""Every change that compiling for the device makes to torch's own names, each with its reason.

They are made when the module is imported, to keep Dynamo and Inductor out of a start that needs neither.
"""

from __future__ import annotations

import inspect
import sys
import threading
from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch

from drynpu import enforce
from drynpu.compile import ahead_of_time
from drynpu.compile.backends import VENDOR_BACKENDS, graph_backend
from drynpu.determinism import patches as determinism_patches
from drynpu.determinism import scope
from drynpu.findings import record
from drynpu.patching import COMPILE, INDUCTOR, RANDOM_REPLAY, patch


def apply() -> None:
    # On the card it lets a graph overwrite its last results. Here every run has its own.
    torch.compiler.npugraph_mark_step_begin = lambda: None  # type: ignore[attr-defined]
    determinism_patches.more_keys.append(_key_of)
    patch("torch._dynamo", COMPILE, _introduce_the_device)
    patch("torch._dynamo", COMPILE, _see_each_traced_operator)
    patch("torch._dynamo", COMPILE, _see_composites_and_formulas)
    patch("torch._dynamo", "a finding for mixed devices in compiled code", _leave_mixed_devices_to_the_card)
    patch("torch._dynamo", RANDOM_REPLAY, _replay_on_the_card)
    patch("torch._dynamo", "loops on permuted tensors", _let_carries_differ)
    patch("torch._dynamo", "branches on permuted tensors", _let_branches_differ)
    patch("torch._dynamo.output_graph", "lines of `python -c` in compiled code", _keep_the_lines_of_a_command)
    patch("torch._functorch.aot_autograd", COMPILE, _keep_verdicts_in_graphs)
    patch("torch._functorch.aot_autograd", "a compiled backward from a permuted result", _keep_rules_off_tangents)
    patch("torch._inductor.config", INDUCTOR, _add_options)
    patch("torch._inductor.codegen.common", INDUCTOR, _answer_for_the_host)
    patch("torch._inductor.codegen.wrapper", INDUCTOR, _charge_buffers)
    patch("torch._inductor.compile_fx", INDUCTOR, _compile_on_the_host)
    patch("torch._inductor.output_code", INDUCTOR, _call_on_aliases)
    patch("torch._export", "checking aot_load's tensors", _refuse_cards_to_loaded_libraries)
    for name in ("torch.export.pt2_archive._package", "torch._inductor.package.package"):  # its home before 2.8
        patch(name, "checking an AOTInductor package's tensors", _refuse_cards_to_loaded_packages)
    patch("torch.nn.attention.flex_attention", "flex_attention on the npu", _admit_the_device)


def _introduce_the_device(dynamo: Any) -> None:
    for name in VENDOR_BACKENDS:
        dynamo.register_backend(partial(graph_backend, name=name), name=name)

    from drynpu.compile import interface, opaque, verdicts

    interface.register(dynamo)
    setattr(torch.ops, opaque.NAMESPACE, opaque.Forms(opaque.NAMESPACE))
    enforce.postpone = verdicts.postpone


def _keep_verdicts_in_graphs(aot_autograd: Any) -> None:
    """Every backend that traces Dynamo's graph into torch's operators does it through this function."""
    from drynpu.compile import verdicts

    compile_module = aot_autograd.aot_module_simplified
    signature = inspect.signature(compile_module)

    @wraps(compile_module)
    def aot_module_simplified(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        partition = bound.arguments.get("partition_fn", signature.parameters["partition_fn"].default)
        bound.arguments["partition_fn"] = verdicts.keeping_verdicts(partition)
        scope.inline_regions(bound.arguments["mod"])
        with verdicts.under_aot_autograd():
            return compile_module(*bound.args, **bound.kwargs)

    for name in (aot_autograd.__name__, "torch._dynamo.backends.common", "functorch.compile"):
        if hasattr(sys.modules.get(name), "aot_module_simplified"):
            sys.modules[name].aot_module_simplified = aot_module_simplified  # type: ignore[attr-defined]


def _keep_rules_off_tangents(_: Any) -> None:
    """torch copies a gradient into the format of its result, which may be channels-last though no call asked for it."""
    from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd

    from drynpu.compile import verdicts

    process = verdicts.muted()(AOTDispatchAutograd.process_runtime_tangent)
    AOTDispatchAutograd.process_runtime_tangent = staticmethod(process)  # type: ignore[method-assign]


def _keep_the_lines_of_a_command(output_graph: Any) -> None:
    """Newer releases leave the lines of `python -c` out of their graphs, as they do those of generated code."""
    if sys.argv[:1] == ["-c"] and (files := getattr(output_graph, "uninteresting_files", None)):
        output_graph.uninteresting_files = lambda: files() - {"<string>"}


def _see_each_traced_operator(_: Any) -> None:
    """The first is asked about each operator before it is made functional, the second before it is decomposed."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.fx.experimental import proxy_tensor

    from drynpu.compile import tracing

    dispatch, decompose = FunctionalTensorMode.__torch_dispatch__, proxy_tensor.maybe_handle_decomp

    def functionalize(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return tracing.functionalize(mode, partial(dispatch, mode, op, types, args, kwargs), op, args, kwargs or {})

    def maybe_handle_decomp(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
        return tracing.trace(mode, partial(decompose, mode, op, args, kwargs), op, args, kwargs)

    FunctionalTensorMode.__torch_dispatch__ = functionalize  # type: ignore[method-assign, assignment]
    proxy_tensor.maybe_handle_decomp = maybe_handle_decomp  # type: ignore[assignment]


def _see_composites_and_formulas(_: Any) -> None:
    """Both stand above autograd, where no mode sees them: the core's composites, and torch's formulas in Python."""
    from drynpu.compile import tracing

    keys = torch._C.DispatchKey
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutogradPrivateUse1")
    names = {name.removeprefix("aten::").partition(".")[0] for name in registered if name.startswith("aten::")}
    packets = [getattr(torch.ops.aten, name) for name in {*names, *torch.ops.aten}]  # in use, if it has a formula
    for op in (getattr(packet, overload) for packet in packets for overload in packet.overloads()):
        if tracing.is_core_composite(op):
            for key in (keys.AutogradPrivateUse1, keys.PrivateUse1):
                op.py_impl(key)(partial(tracing.composite, op, key))
            continue
        for key in op.py_kernels.keys() & {keys.Autograd, keys.CompositeImplicitAutograd}:
            op.py_kernels[key] = partial(tracing.by_another_formula, op, op.py_kernels[key])
            op._dispatch_cache.clear()


def _leave_mixed_devices_to_the_card(_: Any) -> None:
    """Fake tensors refuse them in words of their own, with no finding and whatever the run allows."""
    from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException

    from drynpu.compile import opaque, verdicts

    find = FakeTensor._find_common_device

    def _find_common_device(op: Any, flat_args: Any) -> tuple[torch.device, bool]:
        try:
            return find(op, flat_args)
        except RuntimeError:
            devices = [tensor.device for tensor in opaque.tensors_in(flat_args)]
            cards = [device for device in devices if device.type != "cpu"]
            if not (verdicts.is_compiling() and {card.type for card in cards} == {"npu"}):
                raise
            if op._schema.is_mutable and devices[0].type == "cpu":  # made functional, it would move its tensor
                raise UnsupportedOperatorException(op) from None  # so Dynamo leaves it to eager code
            return cards[0], False

    FakeTensor._find_common_device = staticmethod(_find_common_device)  # type: ignore[method-assign, assignment]


def _let_carries_differ(_: Any) -> None:
    """torch wants the same strides of a carry at each turn. On the card it traces its own."""
    from drynpu.compile.layouts import strided_alike

    modules: list[Any] = [import_module(f"torch._higher_order_ops.{name}") for name in ("while_loop", "scan", "utils")]
    check = modules[0].check_meta_consistency  # before 2.8 the others lack it

    def check_meta_consistency(these: Any, those: Any, *args: Any, **kwargs: Any) -> None:
        if these and len(these) == len(those):
            these, those = zip(*map(strided_alike, these, those), strict=True)
        check(these, those, *args, **kwargs)

    for module in modules:
        module.check_meta_consistency = check_meta_consistency


def _let_branches_differ(_: Any) -> None:
    """Likewise of both branches' results."""
    from drynpu.compile.layouts import strided_alike

    cond = import_module("torch._higher_order_ops.cond")
    name = "_merge_output" if hasattr(cond, "_merge_output") else "_merge_tensors"  # as it was before 2.8
    merge = getattr(cond, name)
    setattr(cond, name, lambda one, other, mode: merge(*strided_alike(one, other), mode))


def _replay_on_the_card(_: Any) -> None:
    """torch's two operators know a fixed list of devices."""
    from torch._prims import rng_prims
    from torch._subclasses import FakeTensorMode

    from drynpu.compile import random_state

    backend_select = torch._C.DispatchKey.BackendSelect
    save, restore = rng_prims.run_and_save_rng_state, rng_prims.run_with_rng_state
    save_elsewhere, restore_elsewhere = save.py_kernels[backend_select], restore.py_kernels[backend_select]

    def run_and_save(op: Any, *args: Any, **kwargs: Any) -> Any:
        if (generator := random_state.generator_for(args, kwargs)) is None:
            return save_elsewhere(op, *args, **kwargs)
        return random_state.padded_state(generator), op(*args, **kwargs)

    def run_with(state: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (generator := random_state.generator_for(args, kwargs)) is None:
            return restore_elsewhere(state, op, *args, **kwargs)
        return random_state.replay(generator, state, op, args, kwargs)

    def fake_run_and_save(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        with mode:
            state, result = run_and_save(op, *args, **kwargs)
        return mode.from_tensor(state, static_shapes=True), result

    save.py_kernels[backend_select], restore.py_kernels[backend_select] = run_and_save, run_with
    save.python_key_table[FakeTensorMode] = fake_run_and_save
    save._dispatch_cache.clear()
    restore._dispatch_cache.clear()


def _add_options(config: Any) -> None:
    """The vendor's options."""
    from drynpu import compat

    compat.add_config_option(config, "npu_backend", "default", str)
    compat.add_config_option(config, "enable_shape_handling", False, bool)
    compat.add_config_option(config, "shape_handling_configs", [], list)
    compat.add_config_option(config, "shape_handling_dict", None, dict)


def _key_of(graph_module: Any) -> Any:
    from drynpu.compile import cache_keys

    return cache_keys.key_of(graph_module)


def _answer_for_the_host(common: Any) -> None:
    """A decomposition asks what the device's code generator can do, before the graph has been moved."""
    features = common.get_backend_features
    common.get_backend_features = lambda device: features("cpu" if str(device).startswith("npu") else device)


def _charge_buffers(wrapper: Any) -> None:
    """Generated code allocates a buffer, or gets it from one of torch's kernels."""
    from drynpu.compile import memory

    generator = wrapper.PythonWrapperCodegen
    begin, allocate = generator.write_header, generator.make_buffer_allocation

    def write_header(self: Any) -> None:
        begin(self)
        self.imports.splice(memory.imports())

    def make_buffer_allocation(self: Any, buffer: Any) -> str:
        return "; ".join(filter(None, [allocate(self, buffer), memory.line_for(buffer)]))

    def charging(generate: Any) -> Any:
        def generate_call(self: Any, kernel: Any, *args: Any) -> None:
            generate(self, kernel, *args)
            if memory.returns_new_memory(kernel.op_overload) and (line := memory.line_for(kernel)):
                self.writeline(line)

        return generate_call

    generator.write_header, generator.make_buffer_allocation = write_header, make_buffer_allocation
    generator.generate_fallback_kernel = charging(generator.generate_fallback_kernel)
    generator.generate_extern_kernel_alloc = charging(generator.generate_extern_kernel_alloc)


def _compile_on_the_host(module: Any) -> None:
    """Every route to Inductor passes here, and it calls itself once for each layer of settings."""
    compile_fx, calls = module.compile_fx, threading.local()

    @wraps(compile_fx)
    def compile_for_the_card(
        model_: Any,
        example_inputs_: Any,
        inner_compile: Any = module.compile_fx_inner,
        config_patches: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        from drynpu.compile import inductor

        if args or getattr(calls, "active", False):
            return compile_fx(model_, example_inputs_, inner_compile, config_patches, *args, **options)
        calls.active = True
        try:
            return inductor.compile_graph(compile_fx, model_, example_inputs_, inner_compile, config_patches, **options)
        finally:
            calls.active = False

    module.compile_fx = compile_for_the_card


def _call_on_aliases(output_code: Any) -> None:
    """Here and not around the compiler, so that code loaded from either disk cache gets it too."""
    from drynpu.compile.retarget import run_on_host

    call = output_code.CompiledFxGraph.__call__

    def call_with_placement(self: Any, inputs: list[Any]) -> Any:
        placement = self.fx_kwargs.get("npu_placement")
        if placement is None:
            return call(self, inputs)
        record.count_call("other_operators")
        return run_on_host(partial(call, self), placement, inputs)

    output_code.CompiledFxGraph.__call__ = call_with_placement


def _refuse_cards_to_loaded_libraries(export: Any) -> None:
    """A library that was compiled for the host does not look at its arguments' device."""
    load = export.aot_load
    export.aot_load = wraps(load)(lambda *args, **kwargs: ahead_of_time.host_only(load(*args, **kwargs)))


def _refuse_cards_to_loaded_packages(module: Any) -> None:
    model = module.AOTICompiledModel
    if model.__module__ == module.__name__:
        model.__call__, model.load_constants = map(ahead_of_time.host_only, (model.__call__, model.load_constants))


def _admit_the_device(flex_attention: Any) -> None:
    """It checks the device against a fixed list. The vendor lifts the check too."""
    validate = flex_attention._validate_device

    def _validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "npu":
            validate(query, key, value)

    flex_attention._validate_device = _validate_device
