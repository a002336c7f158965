"""A level in code that is being captured: the graph keeps it, or the capture is refused.

Dynamo keeps a scope as two calls. When `make_fx` traces one, the nodes made inside it are given its level.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node

from drynpu import compat


class Mark(NamedTuple):
    """Where a scope begins in a graph."""

    graph: Graph
    nodes_before: int
    is_functional: bool  # then a compiler is tracing, which gives single operators their level in a way of its own


def refuse(what: str, capturer: str) -> NoReturn:
    raise NotImplementedError(
        f"{capturer} cannot keep {what}: its graph has no place for a deterministic level. "
        "Set the level around the call of the captured code, or use torch.compile."
    )


def refuse_if_lost(what: str) -> None:
    if torch.compiler.is_exporting():
        refuse(what, "torch.export")
    if torch.jit.is_tracing():
        refuse(what, "torch.jit.trace")
    if compat.is_symbolic_tracing():
        refuse(what, "torch.fx.symbolic_trace")


def unscriptable(function: Callable[..., Any], what: str) -> None:
    function.__prepare_scriptable__ = lambda: refuse(what, "torch.jit.script")  # type: ignore[attr-defined]


def graph_being_traced() -> Graph | None:
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    mode = proxy_tensor and proxy_tensor.get_proxy_mode()
    return mode.tracer.graph if mode else None


def mark() -> Mark | None:
    graph = graph_being_traced()
    functional_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return None if graph is None else Mark(graph, len(graph.nodes), functional_mode is not None)


def computing_nodes(since: Mark) -> list[Node]:
    """Those that still have to be given their level."""
    kinds = HigherOrderOperator if since.is_functional else (HigherOrderOperator, OpOverload)
    nodes = list(since.graph.nodes)[since.nodes_before :]
    return [node for node in nodes if isinstance(node.target, kinds) and not getattr(node.target, "is_view", False)]
