"""Finds the user's own line on the stack."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FrameType

Place = tuple[str, int]

_MACHINERY = ("torch", "torch_npu", "drynpu", "pytest", "_pytest", "pluggy", "xdist", "execnet")
_INTERPRETER = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "scripts"))
_USER, _LIBRARY, _SKIPPED = range(3)


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def users_line(inner: Iterable[Place] = ()) -> Place:
    """The innermost line outside installed packages; failing that, in a library other than torch.

    `inner` are lines further in than the stack, as of a function that is being traced.
    """
    in_library = None
    for place in inner:
        if _kind(place[0], "") == _USER:
            return _absolute(place)
    for frame in frames():
        kind = _kind(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))
        if kind == _USER:
            return _absolute((frame.f_code.co_filename, frame.f_lineno))
        if kind == _LIBRARY and not in_library:
            in_library = frame.f_code.co_filename, frame.f_lineno
    return in_library or ("", 0)


def _absolute(place: Place) -> Place:
    return place if place[0].startswith(("<", os.sep)) else (os.path.abspath(place[0]), place[1])


@lru_cache(maxsize=4096)
def _kind(file: str, module: str) -> int:
    if module.partition(".")[0] in _MACHINERY or (file.startswith("<") and module != "__main__"):
        return _SKIPPED
    if any(f"{os.sep}{folder}{os.sep}" in file for folder in ("site-packages", "dist-packages")):
        return _LIBRARY
    return _SKIPPED if file.startswith(_INTERPRETER) else _USER
