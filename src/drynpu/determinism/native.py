"""The invariant kernels' library, built and loaded when a level first needs it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from pathlib import Path

from drynpu.determinism import unpromised
from drynpu.determinism.operators import TREATMENTS
from drynpu.native_build import NativeLibrary

# No contraction: every fused multiply-add has to be one that the source asks for.
KERNELS = NativeLibrary("invariant", Path(__file__).with_name("kernels"), flags=("-O3", "-ffp-contract=off"))

# A device is told the addresses of `drynpu_level` and `drynpu_find_substitute`.
devices: list[Callable[[int, int], None]] = []
loaded: ctypes.CDLL | None = None
_lock = threading.Lock()


def load() -> ctypes.CDLL:
    global loaded
    with _lock:
        if loaded is None:
            library = KERNELS.load()
            for family, treatment in TREATMENTS.items():
                library.drynpu_treat(family.encode(), int(treatment))
            unpromised.register()
            library.drynpu_govern_composites()
            for connect in devices:
                connect(_address(library.drynpu_level), _address(library.drynpu_find_substitute))
            loaded = library
        return loaded


def instruction_set() -> str:
    function = load().drynpu_instruction_set
    function.restype = ctypes.c_char_p
    return str(function().decode())


def _address(function: ctypes._NamedFuncPointer) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
