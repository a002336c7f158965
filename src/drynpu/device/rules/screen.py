"""The native core's screen, for operators that are being traced and so never reach it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from drynpu.ascend import rules
from drynpu.device.rules import judge

_HIGHEST_COPY_RANK = 8
_COPIES = ("clone", "copy", "_to_copy")
_SPELLINGS = {torch.float64: "DT_DOUBLE"}


def _family(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__).removesuffix("_")


def _card_name(dtype: torch.dtype) -> str:
    return _SPELLINGS.get(dtype) or "DT_" + str(dtype).removeprefix("torch.").upper()


def _traits(tensors: list[Tensor]) -> tuple[list[str], int]:
    return [_card_name(tensor.dtype) for tensor in tensors], max(tensor.dim() for tensor in tensors)


def is_watched(op: OpOverload, on_card: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether running `op` on the device could meet a rule."""
    dtypes, rank = _traits(on_card)
    if _family(op) not in _COPIES:
        return not op.is_view and bool(rules.limits_met(_family(op), dtypes, rank))
    dtypes += [_card_name(kwargs["dtype"])] if kwargs.get("dtype") else []
    asks_for_format = _family(op) == "_to_copy" and "channels_last" in str(kwargs.get("memory_format"))
    return rank > _HIGHEST_COPY_RANK or asks_for_format or any("FLOAT8" in dtype for dtype in dtypes)


def judge_now(op: OpOverload, on_card: list[Tensor]) -> None:
    """For an operator that cannot be left to the device."""
    dtypes, rank = _traits(on_card)
    if refusal := judge.apply_limits(_family(op), dtypes, rank):
        raise RuntimeError(refusal)
