"""The native core, as Python sees it. `native/api.cpp` is the other side."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from drynpu.errors import say
from drynpu.native_build import device_library
from drynpu.settings import Settings
from drynpu.torch_install import find_torch

_NOTICED = "DRYNPU_NOTICED_TORCH"


@cache
def settings() -> Settings:
    """The machine that this process simulates; later changes to the environment are for its children."""
    return Settings.read()


@cache
def _library() -> ctypes.CDLL:
    notice = find_torch().untested_notice
    if notice and os.environ.get(_NOTICED) != notice:
        os.environ[_NOTICED] = notice  # so that child processes do not repeat it
        say(notice)
    return device_library().load()


class _Bridge:
    """Calls the core's operators past the dispatcher's upper layers, so that no mode, tracer or profiler sees them."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        handle: Any = torch._C._dispatch_find_schema_or_throw(f"drynpu::{name}", "")
        function = partial(handle.redispatch_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))
        setattr(self, name, function)
        return function


native = _Bridge()


def call(name: str, *arguments: int | float | str | ctypes.Array[ctypes.c_int64]) -> None:
    function = getattr(_library(), f"drynpu_{name}")
    function.restype = ctypes.c_char_p
    if error := function(*map(_to_c, arguments)):
        raise RuntimeError(error.decode(errors="replace"))


def ask(name: str, *arguments: int, count: int = 1) -> list[int]:
    """Call a function that answers with `count` integers."""
    answer = (ctypes.c_int64 * count)()
    call(name, *arguments, answer)
    return answer[:]


@cache
def notice_once(text: str) -> None:
    """Print one of the card's notices as the card does: on stderr, unseen by `warnings`."""
    call("notice", text)


def _to_c(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return value.encode() if isinstance(value, str) else value
