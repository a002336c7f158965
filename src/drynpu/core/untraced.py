"""Keeps Dynamo out of kernels that are written in Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def untraced(kernel: _Kernel) -> _Kernel:
    """Where compiled code falls back to eager, Dynamo would try to compile the kernel's own frames.

    `torch.compiler.disable` does the same, but imports Dynamo, which takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel
