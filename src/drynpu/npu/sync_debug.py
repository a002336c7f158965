"""Reporting the calls that make the host wait for the card. `native/waits.cpp` lists them."""

from __future__ import annotations

from drynpu import core

_MODES = ("default", "warn", "error")
_state = {"mode": 0}


def set_sync_debug_mode(debug_mode: int | str) -> None:
    if isinstance(debug_mode, str):
        if debug_mode not in _MODES:
            raise RuntimeError("invalid value of debug_mode, expected one of `default`, `warn`, `error`")
        debug_mode = _MODES.index(debug_mode)
    if type(debug_mode) is not int or debug_mode not in range(len(_MODES)):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    core.native.set_sync_debug_mode(_MODES[debug_mode])
    _state["mode"] = debug_mode


def get_sync_debug_mode() -> int:
    return _state["mode"]
