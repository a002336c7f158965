"""`scaled_dot_product_attention`, which the card sends to its fused kernel where it can."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from drynpu import core
from drynpu.rules.predicates import predicate

_SOURCE = "Ascend/op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp"


@predicate(
    "sdpa-mask-dtype",
    "scaled_dot_product_attention",
    argument="attn_mask",
    traits="given",
    evidence=_SOURCE,
    example=lambda x: scaled_dot_product_attention(x.half(), x.half(), x.half(), x),
)
def mask_of_another_dtype(query: Tensor, attn_mask: Tensor, **_: object) -> str | None:
    return None if attn_mask.dtype in (torch.bool, query.dtype) else f"got {attn_mask.dtype} and {query.dtype}"


@predicate(
    "sdpa-math-path",
    "scaled_dot_product_attention",
    evidence=_SOURCE,
    example=lambda x: scaled_dot_product_attention(x, x, x, x),
)
def obstacle_to_fusing(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **_: object) -> str | None:
    if not query.dim() == key.dim() == value.dim() == 4:
        return "its inputs are not 4-D"
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        return "its mask is not bool"
    if query.dtype == torch.float64:
        return "it is in float64"
    if query.is_nested:  # whose sizes cannot be read
        return None
    heads, width, facts = query.shape[1], query.shape[3], core.profile().facts
    if query.dtype == torch.float32 and (width % 4 or value.shape[3] % 4):
        return "its float32 heads are not a multiple of 4 wide"
    is_too_large = width > facts.widest_fused_head or heads > facts.most_fused_heads
    return "its heads are too wide or too many" if is_too_large else None
