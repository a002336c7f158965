"""An operator's results in a shapes-only run, from its plan alone."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from drynpu.ops.call import INDICES, Call, Out
from drynpu.shapes.bridge import is_hollow, made_up


def planned_results(call: Call) -> list[Any] | None:
    """Nothing if the formula has to run: it gives indices or sizes, or writes its arguments."""
    results = getattr(call, "results", ())
    tensors = (value for value in tree_leaves(vars(call)) if isinstance(value, Tensor))
    if not (results and all(map(_is_fixed, results)) and any(map(is_hollow, tensors))):
        return None
    return [_made_up(result, call.device) for result in results]


def _is_fixed(result: Any) -> bool:
    if not isinstance(result, Out):
        return not isinstance(result, Tensor)
    return None not in result.shape and (result.on_host or result.dtype not in INDICES)


def _made_up(result: Any, device: torch.device) -> Any:
    if not isinstance(result, Out):
        return max(result, 0) if isinstance(result, int) else result  # a seed that is yet to be drawn is negative
    if result.on_host:
        return torch.zeros(result.shape, dtype=result.dtype, device="cpu")
    return made_up(torch.empty(result.shape, dtype=result.dtype, device=device))
