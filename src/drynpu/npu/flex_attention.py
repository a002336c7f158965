"""The vendor lets autocast reach `flex_attention`, whose operators know only the CPU's and CUDA's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

_KEY = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _below_autocast(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        return op(*args, **kwargs)


def _in_lower_precision(op: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("npu")
    inputs = (x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value))
    return _below_autocast(op, *inputs, *args, **kwargs)


def register_autocast(module: Any) -> None:
    for op, kernel in ((module.flex_attention, _in_lower_precision), (module.flex_attention_backward, _below_autocast)):
        if not op.has_kernel_for_dispatch_key(_KEY):
            op.py_impl(_KEY)(partial(kernel, op))
