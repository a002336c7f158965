"""The native core's screen, for operators that are being traced and so never reach it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from drynpu.ascend import rules
from drynpu.device.rules import judge

_HIGHEST_COPY_RANK = 8
_SPELLINGS = {torch.float64: "DT_DOUBLE"}


def is_watched(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of one of the device's kernels could meet a rule."""
    return any(_questions(op, args, kwargs))


def judge_now(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Meets the rules that the call would meet."""
    for question in _questions(op, args, kwargs):
        if refusal := judge.judge(*question):
            raise RuntimeError(refusal)


def _card_name(dtype: torch.dtype) -> str:
    return _SPELLINGS.get(dtype) or "DT_" + str(dtype).removeprefix("torch.").upper()


def _questions(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[str, str, str, int, str]]:
    """What the native core would ask of `judge`."""
    family = str(op.overloadpacket.__name__).removesuffix("_")
    on_card = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.device.type == "npu"]
    dtypes, rank = [_card_name(tensor.dtype) for tensor in on_card], max((t.dim() for t in on_card), default=0)
    asks_for_format = "channels_last" in str(kwargs.get("memory_format"))
    if family == "copy":
        if rank > _HIGHEST_COPY_RANK and (len(on_card) == 2 or not on_card[0].is_contiguous()):
            yield "copy-rank", family, "", rank, ""
        if len(set(dtypes)) == 2:
            yield from (("float8-cast", family, dtype, rank, "") for dtype in dtypes if "FLOAT8" in dtype)
    elif family == "_to_copy":
        if asks_for_format and on_card:
            yield "channels-last", "to", "", 0, "Only contiguous_format or preserve_format is supported."
    elif family == "empty" and str(kwargs.get("device")).startswith("npu"):
        if asks_for_format:
            yield (
                "channels-last",
                family,
                "",
                0,
                "Only c10::MemoryFormat::Contiguous is supported for a new npu tensor.",
            )
        if getattr(kwargs.get("dtype"), "is_complex", False):
            yield "complex-jit", family, "", 0, ""
    elif on_card and rules.limits_met(family, dtypes, rank):
        yield "", family, ",".join(dtypes), rank, ""
