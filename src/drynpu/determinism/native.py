"""The invariant kernels' library, built and loaded when a level first needs it."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Protocol, cast

from drynpu import core
from drynpu.determinism import unpromised
from drynpu.determinism.operators import TREATMENTS
from drynpu.native_build import NativeLibrary
from drynpu.sizing import sizing

# No contraction: every fused multiply-add has to be one that the source asks for.
KERNELS = NativeLibrary("invariant", Path(__file__).with_name("kernels"), flags=("-O3", "-ffp-contract=off"))


class Library(Protocol):
    """`kernels/substitutes.cpp` is the other side."""

    def install(self, treatments: dict[str, str], /) -> tuple[int, int]: ...
    def set_process_level(self, level: int, /) -> None: ...
    def set_scope_level(self, level: int | None, /) -> None: ...
    def instruction_set(self) -> str: ...


loaded: Library | None = None
_lock = threading.Lock()


def load() -> Library:
    global loaded
    with _lock:
        if loaded is None:
            KERNELS.load()
            unpromised.register()
            library = cast(Library, core.Bridge("drynpu_invariant"))
            functions = library.install({name: each.name for name, each in TREATMENTS.items()})
            if not sizing().shapes_only:  # the kernels would compute on hollow tensors
                core.native.use_substitutes(*functions)
            loaded = library
        return loaded


def instruction_set() -> str:
    return load().instruction_set()
