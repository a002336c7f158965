"""Finds the user's own line on the stack."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from types import FrameType

Place = tuple[str, int]
NOWHERE: Place = ("", 0)

_MACHINERY = ("torch", "torch_npu", "drynpu", "pytest", "_pytest", "pluggy", "xdist", "execnet")
_INTERPRETER = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts"))
_OURS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_USER, _LIBRARY, _SKIPPED = range(3)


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
    in_library = NOWHERE
    stack = ((frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__"))) for frame in frames())
    for file, line, module in chain(((*place, "") for place in inner), stack):
        kind = _kind(file, module)
        if kind == _USER:
            return (file if file.startswith(("<", os.sep)) else os.path.abspath(file), line), in_library
        if kind == _LIBRARY and in_library == NOWHERE:
            in_library = file, line
    return in_library, NOWHERE


@lru_cache(maxsize=4096)
def _kind(file: str, module: str) -> int:
    if module.partition(".")[0] in _MACHINERY or (file.startswith("<") and module != "__main__"):
        return _SKIPPED
    for folder in ("site-packages", "dist-packages"):
        _, found, inside = file.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return _SKIPPED if inside.partition(os.sep)[0] in _MACHINERY else _LIBRARY
    return _SKIPPED if file.startswith(_INTERPRETER) or (not module and file.startswith(_OURS)) else _USER
