"""The vendor's graph engines, `torchair` and `npugraph_ex`. A traced graph, rewritten as asked, runs on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from drynpu.compile.engine_options import Group, NpugraphExConfig, TorchairConfig, _process_kwargs_options
from drynpu.errors import say
from drynpu.ops.formats import Format

Compiled = Callable[..., Any]
pattern_passes: list[Callable[[GraphModule], object]] = []  # filled late, since matching patterns imports Inductor


@cache
def _say_what_is_not_modelled() -> None:
    say("the graph engine's own limits are not modelled: a graph that compiles here may not on a card")


def _rewritten(graph_module: GraphModule, inputs: Any, config: Any) -> GraphModule:
    if config.post_grad_custom_pre_pass:
        config.post_grad_custom_pre_pass.value(graph_module, inputs, config)
    for replace in pattern_passes if getattr(config, "experimental_config", config).pattern_fusion_pass else ():
        replace(graph_module)
    if config.post_grad_custom_post_pass:
        config.post_grad_custom_post_pass.value(graph_module, inputs, config)
    graph_module.recompile()
    return graph_module


def compile_graph(
    graph_module: GraphModule, inputs: Any, *, config: Group, decompositions: Any = None, **settings: Any
) -> Compiled:
    _say_what_is_not_modelled()
    _process_kwargs_options(config, settings)
    compiled: Compiled = aot_autograd(
        fw_compiler=lambda graph, inputs: boxed_nop(_rewritten(graph, inputs, config), inputs),
        decompositions=decompositions or None,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(graph_module, list(inputs))
    return compiled


class Engine:
    """The functions that both packages have, each with its own kind of configuration."""

    def __init__(self, default_config: Callable[[], Group]) -> None:
        self._default_config = default_config

    def get_npu_backend(self, *, compiler_config: Group | None = None, custom_decompositions: Any = None) -> Compiled:
        config = compiler_config or self._default_config()
        return partial(compile_graph, config=config, decompositions=custom_decompositions)

    def get_compiler(self, compiler_config: Group | None = None) -> Compiled:
        """For a graph that is already in torch's operators, as `aot_autograd` hands it to a compiler."""
        _say_what_is_not_modelled()
        return partial(_rewritten, config=compiler_config or self._default_config())

    def cache_compile(
        self, func: Compiled, *, config: Group | None = None, dynamic: bool = True, **kwargs: Any
    ) -> Compiled:
        """The card's cache saves compile time and changes no value. Here nothing is written."""
        backend = self.get_npu_backend(
            compiler_config=config, custom_decompositions=kwargs.get("custom_decompositions")
        )
        return torch.compile(func, backend=backend, dynamic=dynamic, fullgraph=True, options=kwargs.get("options"))


TORCHAIR, NPUGRAPH_EX = Engine(TorchairConfig), Engine(NpugraphExConfig)


def scheduling_hint(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    """A scope that says on which stream or cores, or in which fused kernel, the card runs a part of a graph."""
    return contextlib.nullcontext()


def npu_wait_tensor(self: Tensor, dependency: Tensor) -> Tensor:
    """Here operators run in the order of the program."""
    return self


def patch_for_hcom() -> None:
    """The vendor needs it only for releases of torch that drynpu does not support."""


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[Compiled], Compiled]:
    """The converter is never called: the operator itself runs."""
    return lambda converter: converter


def set_dim_gears(t: Tensor, dim_gears: dict[int, list[int]]) -> None:
    """The dimensions become dynamic. That a size is one of its gears is not checked."""
    for dim in dim_gears:
        torch._dynamo.mark_dynamic(t, dim)


def use_internal_format_weight(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = torch.ops.npu.npu_format_cast(module.weight.data, Format.FRACTAL_NZ.value)
