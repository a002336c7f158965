"""`scaled_dot_product_attention`, which the card sends to its fused kernel where it can."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from drynpu import core
from drynpu.rules.predicates import predicate
from drynpu.state import options

_SOURCE = "Ascend/op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp"
_WIDEST_COMPATIBLE_HEAD = 256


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
    "sdpa-causal-mask",
    "scaled_dot_product_attention",
    argument="attn_mask",
    traits="given",
    evidence=_SOURCE,
    example=lambda x: scaled_dot_product_attention(x, x, x, x > 0, is_causal=True),
)
def mask_beside_is_causal(is_causal: bool, **arguments: Any) -> str | None:
    if not is_causal:
        return None
    if obstacle_to_fusing(**arguments):
        return "Explicit attn_mask should not be set when is_causal=True"
    return "The attn_mask should be none when is_causal is true"


@predicate(
    "sdpa-fused-limit",
    "scaled_dot_product_attention",
    evidence=f"{_SOURCE} and FlashAttentionKernelNpuOpApi.cpp; opendatalab/MinerU 2791",
    example=lambda x: scaled_dot_product_attention(x, x, x.repeat(1, 1, 1, 2)),
)
def beyond_the_fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float, **_: object
) -> str | None:
    if query.is_nested or obstacle_to_fusing(query, key, value, attn_mask):
        return None
    if dropout_p >= 1:
        return f"The keep_prob value must be in range of (0, 1], but got {1 - dropout_p:g}"
    failed = "NPU function error: call aclnnFlashAttentionScore failed"
    if not (query.numel() and key.numel()):
        return None
    if value.shape[3] > key.shape[3]:
        return (
            f"{failed}: it needs kD >= vD, but the key's head is {key.shape[3]} wide and the value's {value.shape[3]}"
        )
    if attn_mask is not None and attn_mask.dim() < 2:
        return f"{failed}: unsupported atten_mask shape {list(attn_mask.shape)}"
    return None


@predicate(
    "sdpa-broadcast",
    "scaled_dot_product_attention",
    evidence="Ascend/op-plugin, the page of npu_fusion_attention",
    example=lambda x: scaled_dot_product_attention(x, x[:1], x[:1]),
)
def broadcast_into_the_fused_kernel(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **_: object
) -> str | None:
    if query.is_nested or obstacle_to_fusing(query, key, value, attn_mask):
        return None
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        return "batch sizes"
    return "counts of heads" if key.shape[1] != value.shape[1] else None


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
    if key.shape[1] and heads % key.shape[1]:
        return "the query's heads are not a multiple of the key's"
    is_too_large = width > facts.widest_fused_head or heads > facts.most_fused_heads
    if options.are_compatible_impl_enabled():
        is_too_large = is_too_large or max(width, value.shape[3]) > _WIDEST_COMPATIBLE_HEAD
    return "its heads are too wide or too many" if is_too_large else None
