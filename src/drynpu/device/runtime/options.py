"""Switches that pick among the card's kernels. They are kept and can be read back; values stay true."""

from __future__ import annotations

from dataclasses import dataclass

from drynpu.device.runtime.lifecycle import _lazy_init


@dataclass
class _Config:
    allow_internal_format: bool = False


@dataclass
class _Precision:
    allow_hf32: bool

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_hf32" and not isinstance(value, bool):
            raise TypeError(f"allow_hf32 must be a bool, but got {type(value).__name__}")
        super().__setattr__(name, value)


config = _Config()
matmul = _Precision(allow_hf32=False)
conv = _Precision(allow_hf32=True)
_switches = {"jit_compile": False}


def set_compile_mode(jit_compile: bool = False) -> None:
    _switches["jit_compile"] = bool(jit_compile)


def is_jit_compile_false() -> bool:
    _lazy_init()
    return not _switches["jit_compile"]
