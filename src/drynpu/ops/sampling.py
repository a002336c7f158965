"""Filtering logits before a token is drawn."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, Call, Out, like
from drynpu.ops.registry import operator


def _plan(call: Call) -> list[Out]:
    logits = call.logits
    call.expect("logits", FLOATS, ranks=(2,))
    call.require(call.given("p") or call.given("k"), "p or k must be given")
    call.expect("p", (logits.dtype,), logits.shape[:1])
    call.expect_index("k", torch.int32, logits.shape[:1])
    return [like(logits)]


@operator("npu_top_k_top_p", _plan, limits="`p` has the dtype of `logits`, and `k` is int32. Ties with the k-th stay")
def top_k_top_p(call: Call) -> Tensor:
    ranked, order = torch.sort(call.logits.float(), stable=True, dim=1)
    if not ranked.numel():
        return call.allocate()[0]
    if call.k is not None:
        call.require(int(call.k.min()) > 0, "k must hold positive numbers")
        call.documented("the largest k", int(call.k.max()), range(1, 1025))
        least = ranked.gather(1, (ranked.shape[1] - call.k.long()).clamp_(min=0)[:, None])
        ranked.masked_fill_(ranked < least, -torch.inf)
    if call.p is not None:
        dropped = ranked.softmax(1).cumsum_(1) <= 1 - call.p.float()[:, None]
        dropped[:, -1] = False
        ranked.masked_fill_(dropped, -torch.inf)
    return torch.empty_like(ranked).scatter_(1, order, ranked)
