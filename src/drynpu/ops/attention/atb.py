"""The attention of the vendor's Ascend Transformer Boost library. Lengths are on the host; `out` takes the result."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from drynpu.ops.attention.core import Attention
from drynpu.ops.attention.layouts import as_bnsd
from drynpu.ops.attention.masks import Window
from drynpu.ops.call import HALVES, Call, Out
from drynpu.ops.registry import operator


def _width(call: Call, name: str, heads: int) -> int:
    """Checks [tokens, heads, width] or [tokens, heads * width]."""
    call.expect(name, (call.query.dtype,), ranks=(2, 3))
    shape = getattr(call, name).shape
    if shape[1] != heads if len(shape) == 3 else shape[1] % heads:
        call.fail(f"{name} of shape {list(shape)} does not have {heads} heads")
    return int(shape[2] if len(shape) == 3 else shape[1] // heads)


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    return as_bnsd(tokens, "TND" if tokens.dim() == 3 else "TH", heads)


def _check_query(call: Call) -> int:
    call.expect("query", HALVES)
    heads, call.num_kv_heads = call.num_heads, call.num_kv_heads or call.num_heads
    if min(heads, call.num_kv_heads) < 1 or heads % call.num_kv_heads:
        call.fail(f"num_heads={heads} must be a positive multiple of num_kv_heads={call.num_kv_heads}")
    return _width(call, "query", heads)


def _check_out(call: Call, width: int) -> None:
    tokens = call.query.shape[0]
    call.expect("out", (call.query.dtype,), (tokens, call.num_heads, width), (tokens, call.num_heads * width))


def _plan_paged(call: Call) -> list[Out]:
    width = _check_query(call)
    for name in ("key_cache", "value_cache"):
        call.expect(name, (call.query.dtype,), ranks=(4,))
    pages, value_width = (*call.key_cache.shape[:2], call.num_kv_heads), call.value_cache.shape[3]
    call.expect("key_cache", HALVES, (*pages, width))
    call.expect("value_cache", HALVES, (*pages, value_width))
    call.expect_index("block_table", torch.int32, ranks=(2,))
    call.expect_index("context_lens", torch.int32, ranks=(1,))
    if call.context_lens.shape[0] > min(call.query.shape[0], call.block_table.shape[0]):
        call.fail("query and block_table must have a row for each of context_lens")
    _check_out(call, value_width)
    return []


@operator(
    "_npu_paged_attention",
    _plan_paged,
    host_arguments=("context_lens",),
    limits="One query token a sequence, into `out`. `context_lens` is a CPU tensor",
)
def paged_attention(call: Call) -> list[Tensor]:
    query, out = (_by_head(x, call.num_heads) for x in (call.query, call.out))
    size, result = call.key_cache.shape[1], torch.zeros_like(out)
    call.expect_within("context_lens", call.context_lens, 0, call.block_table.shape[1] * size + 1)
    for entry, length in enumerate(call.context_lens.tolist()):
        pages, row = call.block_table[entry, : -(-length // size)], slice(entry, entry + 1)
        call.expect_within("block_table", pages, 0, len(call.key_cache))
        key, value = (
            _by_head(cache.index_select(0, pages).flatten(0, 1)[:length], call.num_kv_heads)
            for cache in (call.key_cache, call.value_cache)
        )
        Attention(query[:, :, row], key, value, call.scale_value, Window()).forward(result[:, :, row])
    out.copy_(result)
    return []


@operator(
    "_npu_paged_attention_get_workspace",
    lambda call: [*_plan_paged(call), Out([0], torch.uint8)],
    host_arguments=("context_lens",),
    limits="Checks the arguments. The workspace is empty",
)
def paged_workspace(call: Call) -> list[Tensor]:
    return call.allocate()


def _plan_packed(call: Call) -> list[Out]:
    width = _check_query(call)
    call.require(_width(call, "key", call.num_kv_heads) == width, "key must have the head size of query")
    _check_out(call, _width(call, "value", call.num_kv_heads))
    call.expect_index("seq_len", torch.int32, ranks=(1,))
    if call.given("mask"):
        call.expect("mask", (call.query.dtype,), ranks=(2, 3, 4))
        square, counts = call.mask.shape[-2:], (1, call.seq_len.shape[0])
        leading = [(), *((count, *heads) for count in counts for heads in ((), (1,), (call.num_heads,)))]
        call.expect("mask", HALVES, *((*sizes, *square) for sizes in leading))
    return []


def _mask_of(call: Call, entry: int, length: int) -> tuple[Tensor | None, Tensor | None]:
    """What hides a key, and what is added to its score: a float16 mask is added, and a bfloat16 one holds flags."""
    if not call.given("mask"):
        return None, None
    mask = call.mask[(None, None) if call.mask.dim() == 2 else (slice(None), None) if call.mask.dim() == 3 else ...]
    call.require(min(mask.shape[2:]) >= length, f"mask must cover a sequence of {length} tokens")
    mask = mask[min(entry, len(mask) - 1), None, :, :length, :length]
    if torch.bfloat16 in (mask.dtype, call.query.dtype):
        return mask, None
    hidden = mask.isneginf()
    return hidden, mask.masked_fill(hidden, 0)


@operator(
    "_npu_flash_attention",
    _plan_packed,
    host_arguments=("seq_len",),
    may_be_none=("mask",),
    limits="Packed sequences, into `out`. `seq_len` is a CPU tensor. A float16 `mask` is added; in bfloat16, 1 hides",
)
@operator("_npu_flash_attention_unpad", _plan_packed, host_arguments=("seq_len",), limits="The same, without a mask")
def packed_attention(call: Call) -> list[Tensor]:
    query, out = (_by_head(x, call.num_heads) for x in (call.query, call.out))
    key, value = (_by_head(x, call.num_kv_heads) for x in (call.key, call.value))
    lengths, tokens = call.seq_len.tolist(), min(len(call.query), len(call.key), len(call.value))
    if min(lengths, default=0) < 0 or sum(lengths) > tokens:
        call.fail(f"seq_len must be lengths that sum to the {tokens} tokens, but got {lengths}")
    result = torch.zeros_like(out)
    for entry, (length, end) in enumerate(zip(lengths, accumulate(lengths), strict=True)):
        own = (..., slice(end - length, end), slice(None))
        hidden, bias = _mask_of(call, entry, length)
        Attention(query[own], key[own], value[own], call.scale_value, Window(), hidden, bias).forward(result[own])
    out.copy_(result)
    return []
