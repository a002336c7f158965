"""Inductor for graphs on the card."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from drynpu import enforce
from drynpu.compile import ahead_of_time, memory, retarget, tracing, verdicts
from drynpu.determinism import guard, levels, scope
from drynpu.determinism.patches import uses_card
from drynpu.patching import INDUCTOR, require

# The vendor's code generators. Here each means Inductor's C++ for the host.
NPU_BACKENDS = ("default", "ascendc", "dvm", "mlir", "triton_experimental")


def compile_graph(
    compile_fx: Callable[..., Any],
    model: GraphModule,
    inputs: Sequence[Any],
    inner_compile: Callable[..., Any],
    config_patches: dict[str, Any] | None,
    **options: Any,
) -> Any:
    patches = dict(config_patches or {})
    level = levels.current_level()
    if uses_card(model, inputs):
        require(INDUCTOR)
        if V.aot_compilation is True:
            ahead_of_time.refuse_to_compile()
        if (backend := _backend_name(patches.get("npu_backend"))) == "ascendc":
            guard.card_guards_too.set(True)
        elif backend == "default":
            enforce.refuse("inductor-needs-triton")
        # Random operators draw from the card's generator, as they do eagerly.
        patches["fallback_random"] = True
        patches["cpp_wrapper"] = False  # it changes no value, and the Python one charges the card
        if levels.HIGHEST_LEVEL in {level, *scope.levels_entered(model)}:
            # Otherwise half-precision values are rounded where fusions end, and those move with the shapes.
            patches["emulate_precision_casts"] = True
    with _tracing_for_inductor(True), verdicts.muted():
        return compile_fx(model, inputs, _at_level(level, inner_compile), patches or None, **options)


def _backend_name(option: str | None) -> str:
    for name in (option, getattr(config, "npu_backend", None), os.environ.get("TORCHINDUCTOR_NPU_BACKEND")):
        if name and name != "default":
            if name in NPU_BACKENDS:
                return str(name)
            message = f"unknown npu_backend {name!r}, so the default is used. The names: {', '.join(NPU_BACKENDS)}"
            warnings.warn(message, stacklevel=2)
            break
    return "default"


@contextlib.contextmanager
def _tracing_for_inductor(tracing_now: bool) -> Iterator[None]:
    before, tracing.state.for_inductor = tracing.state.for_inductor, tracing_now
    try:
        yield
    finally:
        tracing.state.for_inductor = before


@contextlib.contextmanager
def _as_when_traced(level: int, flag: bool) -> Iterator[None]:
    """A backward graph is compiled when it first runs, by which time the level may have changed."""
    flag_now, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    with levels.at_level(level):
        if flag != flag_now:
            torch.use_deterministic_algorithms(flag, warn_only=warn_only)
        try:
            yield
        finally:
            if flag != flag_now:
                torch.use_deterministic_algorithms(flag_now, warn_only=warn_only)


def _at_level(level: int, inner_compile: Callable[..., Any]) -> Callable[..., Any]:
    flag = torch.are_deterministic_algorithms_enabled()

    def compile_inner(graph_module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        with _as_when_traced(level, flag), _tracing_for_inductor(False):
            if not (cards := retarget.cards_used(graph_module.graph)):
                return inner_compile(graph_module, inputs, **options)
            if torch._inductor.config.enable_shape_handling:  # type: ignore[attr-defined]
                warnings.warn("drynpu: enable_shape_handling is not modelled: no input is padded.", stacklevel=2)
            # Generated code would reuse one card's buffer for another's.
            if len(cards) > 1 or not any(node.op == "call_function" for node in graph_module.graph.nodes):
                return _uncompiled(graph_module, level)
            if name := retarget.obstacle(graph_module):
                warnings.warn(
                    f"drynpu: Inductor cannot take {name} on the npu, so its graph runs op by op.", stacklevel=2
                )
                return _uncompiled(graph_module, level)
            moved, placement = retarget.retarget(graph_module, level)
            inputs = [retarget.as_on_host(value) if isinstance(value, Tensor) else value for value in inputs]
            # Inductor hashes its options into the cache key, and stores them with the code.
            with memory.generating_for(*cards):
                return inner_compile(moved, inputs, **options, npu_placement=placement)

    return compile_inner


def _uncompiled(graph_module: GraphModule, level: int) -> Any:
    def run(*inputs: Any) -> Any:
        with levels.at_level(level):
            return graph_module(*inputs)

    return make_boxed_func(run)
