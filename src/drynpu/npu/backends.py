"""Functions that the vendor keeps for CUDA scripts. As on the card, each warns, and at most sets a flag of torch's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.backends import cuda


def _only_a_flag(kernel: str) -> None:
    warnings.warn(f"The device operator does not support {kernel} sdp: this is only torch's flag.", stacklevel=3)


def flash_sdp_enabled() -> bool:
    _only_a_flag("flash")
    return bool(cuda.flash_sdp_enabled())


def enable_flash_sdp(enabled: bool) -> None:
    _only_a_flag("flash")
    cuda.enable_flash_sdp(enabled)


def mem_efficient_sdp_enabled() -> bool:
    _only_a_flag("mem_efficient")
    return bool(cuda.mem_efficient_sdp_enabled())


def enable_mem_efficient_sdp(enabled: bool) -> None:
    _only_a_flag("mem_efficient")
    cuda.enable_mem_efficient_sdp(enabled)


def math_sdp_enabled() -> bool:
    _only_a_flag("math")
    return bool(cuda.math_sdp_enabled())


def enable_math_sdp(enabled: bool) -> None:
    _only_a_flag("math")
    cuda.enable_math_sdp(enabled)


@contextmanager
def sdp_kernel(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True
) -> Iterator[dict[str, Any]]:
    def set_flags(flash: bool, math: bool, mem_efficient: bool) -> None:
        cuda.enable_flash_sdp(flash)
        cuda.enable_math_sdp(math)
        cuda.enable_mem_efficient_sdp(mem_efficient)

    _only_a_flag("flash, math, mem_efficient")
    previous = cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    try:
        set_flags(enable_flash, enable_math, enable_mem_efficient)
        yield {}
    finally:
        set_flags(*previous)


def preferred_linalg_library(backend: Any = None) -> Any:
    warnings.warn("torch.npu.preferred_linalg_library isn't implemented on the card.", stacklevel=2)
    return torch._C._LinalgBackend.Default


def current_blas_handle() -> None:
    warnings.warn("NPU does not use blas handle.", stacklevel=2)


def version() -> None:
    warnings.warn("torch.npu.aclnn.version isn't implemented on the card.", stacklevel=2)
