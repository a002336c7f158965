"""`npugraph_ex.scope`: a level for part of a program, eager or compiled.

Dynamo puts `enter_scope` and `exit_scope` into its graph as they are, so a backend that runs the graph
gets the scope, and one that traces it finds the level in force at each operator.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from drynpu import patching
from drynpu.determinism import capture, levels

_SCOPE = "npugraph_ex.scope.deterministic"


def _scopes_being_traced() -> list[int] | None:
    """Dynamo's own stack of scopes, while it works out a graph. It may abandon the graph at any point."""
    context = torch._guards.TracingContext.try_get()
    if context is None or sys.modules["torch._dynamo.utils"].get_current_node() is None:
        return None
    scopes: list[int] = vars(context).setdefault("npu_scopes", [])
    return scopes


def enter_scope(level: int) -> None:
    capture.refuse_if_lost(_SCOPE)
    if torch.is_grad_enabled():
        patching.require(patching.SCOPE_IN_TRAINING)
    if (traced := _scopes_being_traced()) is None:
        levels.push_scope(level, capture.mark())
    else:
        traced.append(level)


def exit_scope() -> None:
    if (traced := _scopes_being_traced()) is not None:
        traced.pop()
        return
    level, mark = levels.current_level(), levels.scope_mark()
    levels.unwind_scopes(levels.scope_depth() - 1)
    for node in capture.computing_nodes(mark) if mark else ():
        if getattr(node.target, "__name__", "") == "with_effects":  # torch has to find these nodes as they are
            if not str(node.args[1]).startswith(("aten.", "profiler.")):  # which only check, print or time
                raise NotImplementedError(f"A compiler cannot keep {_SCOPE} around {node.args[1]}, which has effects.")
            continue
        node.args = (level, node.target, *node.args)  # type: ignore[arg-type]
        node.target = write_at_level if node.is_impure() else call_at_level


def call_at_level(level: int, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _LevelScope(level):
        return op(*args, **kwargs)


@torch.fx.node.has_side_effect
def write_at_level(level: int, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_at_level(level, op, *args, **kwargs)


def at_this_level(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, to be run later at the level that is in force now."""
    level = levels.current_level()

    def run(*args: Any, **kwargs: Any) -> Any:
        if _get_deterministic_level() == level:
            return function(*args, **kwargs)
        return call_at_level(level, function, *args, **kwargs)

    return run


def _get_deterministic_level() -> int:
    traced = getattr(torch._guards.TracingContext.try_get(), "npu_scopes", None)
    return traced[-1] if traced else levels.read_level()


# What torch.compiler.assume_constant_result sets, without importing Dynamo. The guard makes it true.
_get_deterministic_level._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _LevelScope:
    def __init__(self, level: int) -> None:
        self.level = level

    def __enter__(self) -> None:
        enter_scope(self.level)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        exit_scope()


class _CoreLimit:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass


def deterministic(level: int) -> _LevelScope:
    """Runs the operators inside a `with` block, on this thread, at `level`."""
    return _LevelScope(levels.checked(level))


capture.unscriptable(deterministic, _SCOPE)


def limit_core_num(op_aicore_num: int, op_vectorcore_num: int, stream: Any = None) -> _CoreLimit:
    """On the card this shares out cores, which changes speed and no value. Here it checks the counts."""
    for name, count in (("op_aicore_num", op_aicore_num), ("op_vectorcore_num", op_vectorcore_num)):
        if not isinstance(count, int) or isinstance(count, bool):
            raise TypeError(f"{name} is a number of cores, not {type(count).__name__}")
        if count < 0:
            raise ValueError(f"{name} is a number of cores, and cannot be {count}")
    return _CoreLimit()


def levels_entered(graph_module: torch.nn.Module) -> set[int]:
    graphs = (module.graph for module in graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    entries = enter_scope, call_at_level, write_at_level
    return {node.args[0] for graph in graphs for node in graph.nodes if node.target in entries}


def inline_regions(graph_module: torch.nn.Module) -> None:
    """A region of `nested_compile_region` is traced once for all its calls, which may be at different levels."""
    for module in graph_module.modules() if levels_entered(graph_module) else ():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.target is getattr(torch.ops.higher_order, "invoke_subgraph", False):
                    node.target = _call_region
            module.recompile()


def _call_region(region: Callable[..., Any], identifier: str, *operands: Any) -> Any:
    is_packed = len(operands) == 1 and isinstance(operands[0], tuple | list)  # as in torch 2.7
    return region(*(operands[0] if is_packed else operands))


def unwinding(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has no `finally`, so an error inside a scope would leave it open."""

    def run(*args: Any, **kwargs: Any) -> Any:
        depth = levels.scope_depth()
        try:
            return function(*args, **kwargs)
        finally:
            levels.unwind_scopes(depth)

    return run
