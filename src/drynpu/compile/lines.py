"""The user's lines, which a traced graph has lost by the time that it runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from drynpu.findings.locate import traced_places


def of(meta: dict[str, Any]) -> str:
    """A node's, as a row of "file:line" for the library's, if any, and one for the user's."""
    return "\n".join(f"{file}:{line}" for file, line in traced_places(meta))


def being_traced() -> str:
    return of(fx_traceback.get_current_meta())


def of_graph(graph_module: torch.nn.Module) -> list[str]:
    graphs = (module.graph for module in graph_module.modules() if isinstance(module, torch.fx.GraphModule))
    return [of(node.meta) for graph in graphs for node in graph.nodes if node.op.startswith("call")]


def call_at(line: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` from a frame at that line, which findings and tracebacks then show."""
    if not line:
        return function(*args, **kwargs)
    inner, _, outer = line.rpartition("\n")
    return _caller_at(outer)(call_at, (inner, function, *args), kwargs)


@lru_cache(maxsize=4096)
def _caller_at(line: str) -> Callable[..., Any]:
    file, _, number = line.rpartition(":")
    template = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    code = template.replace(co_filename=file, co_firstlineno=int(number), co_name="<compiled>")
    return FunctionType(code, {"__name__": "__main__"})
