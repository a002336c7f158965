"""Joins attention over several parts of the keys into attention over all of them."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.attention.core import HIDDEN
from drynpu.ops.call import FLOATS, Call, Out, like
from drynpu.ops.registry import operator


def _plan(call: Call) -> list[Out | None]:
    call.one_of("update_type", (0, 1))
    call.require(0 < len(call.lse) == len(call.local_out), "lse and local_out must hold as many tensors, at least one")
    first = call.local_out[0]
    call.expect("local_out", FLOATS, ranks=(2,))
    call.expect_like("local_out", first)
    call.expect("lse", (torch.float32,), first.shape[:1])
    call.documented("the number of parts", len(call.lse), range(1, 17))
    call.documented("the head size", first.shape[1], range(8, 513, 8))
    return [like(first), like(call.lse[0]) if call.update_type else None]


@operator("npu_attention_update", _plan, limits="The second result is None unless `update_type` is 1")
def attention_update(call: Call) -> list[Tensor | None]:
    lse = torch.stack(call.lse, 1)
    peak = lse.amax(1, keepdim=True).clamp_(min=HIDDEN)
    shares = (lse - peak).exp_()
    total = shares.sum(1, keepdim=True)
    shares /= total.clamp(min=1)  # less only if no part saw a key
    out = torch.zeros_like(call.local_out[0], dtype=torch.float32)
    for part, share in zip(call.local_out, shares.unbind(1), strict=True):
        out += part * share[:, None]
    return [out, (peak + total.log())[:, 0] if call.update_type else None]
