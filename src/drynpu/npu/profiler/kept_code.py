"""Keeps Python code alive while it is traced.

torch's tracer holds bare pointers to the names of each frame's code, and reads them only afterwards. By then an
import or a compilation has freed its code, and the names are whatever took their memory.
"""

from __future__ import annotations

import gc
import sys
from functools import cache
from types import FunctionType, GeneratorType

from drynpu.core.untraced import untraced
from drynpu.findings.locate import frames

_NEW_CODE = frozenset({"exec", "code.__new__", "function.__new__"})  # their arguments hold the code, or its names
_keepers: list[list[object]] = []


def start(kept: list[object]) -> None:
    """Adds to `kept` all the code that can run from now until `stop`."""
    _listen()
    _keepers.append(kept)
    kept += [frame.f_code for top in sys._current_frames().values() for frame in frames(top)]
    for item in gc.get_objects():
        if type(item) is FunctionType:
            kept.append(item.__code__)
        elif type(item) is GeneratorType:
            kept.append(item.gi_code)


def stop() -> None:
    _keepers.clear()


@cache
def _listen() -> None:
    @untraced
    def keep(event: str, arguments: tuple[object, ...]) -> None:
        if _keepers and event in _NEW_CODE:
            _keepers[0].append(arguments)

    sys.addaudithook(keep)  # for good: Python cannot remove one
