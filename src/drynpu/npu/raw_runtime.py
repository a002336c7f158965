"""`torch.npu.npurt()`: four calls of the card's runtime, which answer with a status code."""

from __future__ import annotations

import ctypes
import itertools
from types import SimpleNamespace

from drynpu import core
from drynpu.state.lifecycle import _lazy_init

_SUCCESS = 0
_INVALID_PARAMETER = 107000

_stream_handles = itertools.count(1 << 32)
_live_streams: set[int] = set()


def _status(done: object) -> int:
    return _SUCCESS if done else _INVALID_PARAMETER


def npuHostRegister(ptr: int, size: int, flags: int) -> int:
    return _status(ptr and size > 0 and core.native.pin_range(ptr, size))


def npuHostUnregister(ptr: int) -> int:
    return _status(core.native.unpin_range(ptr))


def npuStreamCreate(ptr: int) -> int:
    """Writes the new stream's handle at the address `ptr`."""
    if ptr:
        ctypes.c_void_p.from_address(ptr).value = handle = next(_stream_handles)
        _live_streams.add(handle)
    return _status(ptr)


def npuStreamDestroy(ptr: int) -> int:
    known = ptr in _live_streams
    _live_streams.discard(ptr)
    return _status(known)


_npurt = SimpleNamespace(
    **{call.__name__: call for call in (npuHostRegister, npuHostUnregister, npuStreamCreate, npuStreamDestroy)}
)


def npurt() -> SimpleNamespace:
    _lazy_init()
    return _npurt
