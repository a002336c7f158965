"""Finds the user's own line on the stack."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from types import FrameType
from typing import Any, Literal

Place = tuple[str, int]
_Line = tuple[str, int, str]  # with the name of its module
NOWHERE: Place = ("", 0)

_MACHINERY = ("torch", "torch_npu", "drynpu", "pytest", "_pytest", "pluggy", "xdist", "execnet")
_INTERPRETER = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts"))
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_USER, _LIBRARY, _SKIPPED = range(3)
_TRACED_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)
_GRAPH_CODE = "<eval_with_key>"  # how torch.fx names the code of a graph

_graph_places: dict[Place, list[Place]] = {}


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def places(inner: Iterable[Place] = ()) -> tuple[Place, Place]:
    """The innermost line outside installed packages, and the line that it led to in a library other than torch.

    With no line of the user's, the library's comes first. `inner` are lines further in than the stack, as of a
    function that is being traced.
    """
    return _innermost(chain(map(_with_module, inner), _stack()))


def caller_of_ours() -> Literal["user", "library", "torch"]:
    """Whose code has called drynpu, be it through the standard library."""
    for frame in frames():
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] == "torch":
            return "torch"
        if (kind := _kind(frame.f_code.co_filename, module)) != _SKIPPED:
            return "user" if kind == _USER else "library"
    return "torch"


def frames_to_the_users(innermost: FrameType | None) -> int | None:
    """How many frames decide the places. None if their lines alone do not."""
    count = 0
    for count, frame in enumerate(frames(innermost) if innermost else (), 1):
        module = str(frame.f_globals.get("__name__"))
        if module == "torch.fx.interpreter":
            return None
        if _kind(frame.f_code.co_filename, module) == _USER:
            return count
    return count


def traced_places(meta: dict[str, Any]) -> list[Place]:
    """Likewise for a node of torch.fx, innermost first. A derivative has none: `backward` is called at its line."""
    if meta.get("in_grad_fn") or meta.get("partitioner_tag") == "is_backward":
        return []
    lines = [_with_module((file, int(line))) for file, line in _TRACED_FRAME.findall(meta.get("stack_trace") or "")]
    return [place for place in reversed(_innermost(reversed(lines))) if place != NOWHERE]


def _innermost(lines: Iterable[_Line]) -> tuple[Place, Place]:
    in_library = NOWHERE
    for file, line, module in lines:
        kind = _kind(file, module)
        if kind == _USER:
            return (file if file.startswith(("<", os.sep)) else os.path.abspath(file), line), in_library
        if kind == _LIBRARY and in_library == NOWHERE:
            in_library = file, line
    return in_library, NOWHERE


def _with_module(place: Place) -> _Line:
    """A traced line comes without its module's name."""
    return *place, "__main__" if place[0] in ("<string>", "<stdin>") else ""


def _stack() -> Iterator[_Line]:
    for frame in frames():
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_filename.startswith(_GRAPH_CODE):
            yield from map(_with_module, _places_in_graph(frame))
        elif module == "torch.fx.interpreter" and code.co_name == "run_node":
            yield from map(_with_module, traced_places(frame.f_locals["n"].meta))
        else:
            yield code.co_filename, frame.f_lineno, module


def _places_in_graph(frame: FrameType) -> list[Place]:
    """Of the node that a graph's generated code is running."""
    if (place := (frame.f_code.co_filename, frame.f_lineno)) not in _graph_places:
        graph_module: Any = frame.f_locals.get("self")
        index = getattr(graph_module, "_lineno_map", {}).get(frame.f_lineno - frame.f_code.co_firstlineno)
        nodes = [] if index is None else list(graph_module.graph.nodes)[index : index + 1]
        _graph_places[place] = traced_places(nodes[0].meta) if nodes else []
    return _graph_places[place]


@lru_cache(maxsize=4096)
def _kind(file: str, module: str) -> int:
    if module.partition(".")[0] in _MACHINERY or (file.startswith("<") and module != "__main__"):
        return _SKIPPED
    for folder in ("site-packages", "dist-packages"):
        _, found, inside = file.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return _SKIPPED if inside.partition(os.sep)[0] in _MACHINERY else _LIBRARY
    return _SKIPPED if file.startswith(_INTERPRETER) or (not module and file.startswith(_OURS)) else _USER
