"""Attention for inference. The prompt and incremental operators are the fused one under other names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from drynpu.device.ops.attention import masks
from drynpu.device.ops.attention.caches import Cache
from drynpu.device.ops.attention.core import HIDDEN, Attention
from drynpu.device.ops.attention.layouts import as_bnsd, measure, shape_in, spans
from drynpu.device.ops.attention.masks import Sparse, Window
from drynpu.device.ops.call import HALVES, Call, Out
from drynpu.device.ops.packing import saturate
from drynpu.device.ops.registry import operator

_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)
_HIGH_PRECISION_MODES = 10  # the prompt operator takes a sparse mode plus this
_ABSENT_FROM_OLDER_FORMS = (
    *("actual_seq_lengths_kv", "block_table", "query_padding_size", "kv_padding_size"),
    *("query_rope", "key_rope", "key_shared_prefix", "value_shared_prefix", "actual_shared_prefix_len"),
)


def _plan(call: Call) -> list[Out]:
    call.one_of("input_layout", _LAYOUTS)
    source, _, target = call.input_layout.partition("_")
    call.layouts = source, target or source
    if call.query.dtype == torch.int8:
        call.refuse("an int8 query")
    call.refuse_given("padding_mask")
    if not call.key.is_floating_point():  # otherwise there is nothing for it to scale
        call.refuse_given("key_rope_antiquant_scale")
    unused = "dequant_scale1", "dequant_scale2", "deq_scale1", "deq_scale2", "quant_scale1"
    call.forbids(*unused, when="unless query is int8")
    call.expect("query", HALVES)
    call.expect("key", (call.query.dtype, torch.int8, torch.int32))
    call.expect("value", (call.key.dtype,))
    call.one_of("sparse_mode", range(5))
    heads = call.num_heads
    kv_heads = call.num_key_value_heads or heads
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        call.fail(f"num_heads={heads} must be a positive multiple of num_key_value_heads={kv_heads}")
    batch, _, rows, width = measure(call, "query", source, heads, "num_heads")
    call.packed = "T" in source
    call.decoding = not call.packed and rows == 1 and call.query_rope is None
    if call.packed:
        call.needs("actual_seq_lengths", "actual_seq_lengths_kv", when=f"for input_layout {call.input_layout}")
        call.forbids("query_padding_size", "kv_padding_size", "key_shared_prefix", when="for packed sequences")
    call.sequences = len(call.actual_seq_lengths) if call.packed else batch
    _check_caches(call, kv_heads, batch, rows, width)
    _check_masks(call)
    value_width = call.caches[1].width
    if call.given("quant_offset2"):
        call.needs("quant_scale2", when="with quant_offset2")
    if call.given("quant_scale2"):
        call.expect("quant_scale2", (torch.float32, torch.bfloat16))
        call.expect_like("quant_offset2", call.quant_scale2)
        count = call.quant_scale2.numel()
        call.require(count == 1 or count == heads * value_width, "quant_scale2 must have 1 or N * D elements")
    dtype = torch.int8 if call.given("quant_scale2") else call.query.dtype
    lse = shape_in("TND" if call.packed else "BNSD", batch, heads, rows, 1) if call.softmax_lse_flag else [0]
    return [Out(shape_in(call.layouts[1], batch, heads, rows, value_width), dtype), Out(lse, torch.float32)]


def _check_caches(call: Call, kv_heads: int, batch: int, rows: int, width: int) -> None:
    layout = call.layouts[0]
    if call.block_table is not None:
        call.expect("block_table", (torch.int32,), ranks=(2,))
        call.require(len(call.block_table) >= call.sequences, "block_table must have a row for each sequence")
        call.needs(call.kv_lengths_name, when="with block_table")
        call.forbids("query_padding_size", "kv_padding_size", "key_shared_prefix", when="with block_table")
    if call.key.is_floating_point():
        owners, kinds = ("", "key_", "value_"), ("scale", "offset")
        call.forbids(
            *(f"{owner}antiquant_{kind}" for owner in owners for kind in kinds), when="unless key is quantised"
        )
    key, value = call.caches = [Cache(call, name, layout, kv_heads, batch) for name in ("key", "value")]
    call.require(key.width == width, f"key must have the head size of query, {width}, but has {key.width}")
    call.require(key.length == value.length, "key and value must have the same length")
    for first, second in (("query_rope", "key_rope"), ("key_shared_prefix", "value_shared_prefix")):
        call.require(call.given(first) == call.given(second), f"{first} and {second} must be given together")
        for name in (first, second):
            call.expect(name, (call.query.dtype,))
    if call.key_rope is not None:
        call.caches.append(rope := Cache(call, "key_rope", layout, kv_heads, batch))
        call.require(rope.length == key.length, "key_rope must have the length of key")
        call.expect("query_rope", HALVES, shape_in(layout, batch, call.num_heads, rows, rope.width))
    call.shared = 0
    if call.key_shared_prefix is not None:
        if key.factors:
            call.refuse("key_shared_prefix with a quantised key")
        length = measure(call, "key_shared_prefix", layout, kv_heads, "num_key_value_heads")[2]
        call.expect("key_shared_prefix", HALVES, shape_in(layout, 1, kv_heads, length, key.width))
        call.expect("value_shared_prefix", HALVES, shape_in(layout, 1, kv_heads, length, value.width))
        call.shared = call.actual_shared_prefix_len[0] if call.actual_shared_prefix_len else length
        call.require(0 <= call.shared <= length, f"actual_shared_prefix_len must be at most {length}")


def _check_masks(call: Call) -> None:
    call.expect("pse_shift", (call.query.dtype,), ranks=(4,))
    if (bias := call.pse_shift) is not None:
        call.expect("pse_shift", HALVES, *((count, call.num_heads, *bias.shape[2:]) for count in (call.sequences, 1)))
    call.expect("atten_mask", _MASK_DTYPES, ranks=(2, 3, 4))
    mask, compressed = call.atten_mask, call.sparse_mode not in masks.FULL_MASK_MODES
    if call.decoding and compressed:  # the mode then has no effect
        if mask is not None and mask.shape[-2] > call.sequences and mask.shape[-2:] == masks.compressed_shapes(0)[0]:
            call.atten_mask = mask = None
        call.sparse_mode, compressed = Sparse.DEFAULT, False
    if compressed:
        call.needs("atten_mask", when=f"with sparse_mode={call.sparse_mode}")
        call.expect("atten_mask", _MASK_DTYPES, *masks.compressed_shapes(call.sparse_mode))
    elif mask is not None and mask.dim() > 2:
        middle = [1] * (mask.dim() - 3)
        if call.decoding and mask.dim() == 4 and mask.shape[1] == call.num_heads:
            middle = [call.num_heads]
        call.expect("atten_mask", _MASK_DTYPES, *((count, *middle, *mask.shape[-2:]) for count in (call.sequences, 1)))
    elif mask is not None and call.decoding:
        call.expect("atten_mask", _MASK_DTYPES, (call.sequences, mask.shape[1]), (1, mask.shape[1]))


def _extents(call: Call, name: str, padding: Tensor | None, limit: int, running: bool) -> list[slice]:
    """Where each sequence's valid tokens are."""
    lengths = getattr(call, name)
    if running:
        call.require(len(lengths) == call.sequences, f"{name} must have {call.sequences} entries")
        return spans(call, name, lengths, limit)
    if not lengths:
        return [slice(0, limit)] * call.sequences
    lengths = lengths * call.sequences if len(lengths) == 1 else lengths
    if len(lengths) < call.sequences or not all(0 <= length <= limit for length in lengths[: call.sequences]):
        call.fail(f"{name} must hold 1 or {call.sequences} lengths of at most {limit}, but got {lengths}")
    if padding is None:
        return [slice(0, length) for length in lengths[: call.sequences]]
    end = limit - max(0, int(padding))
    if not call.decoding and end < max(lengths[: call.sequences]):
        call.fail(f"{name} and its padding size exceed the length {limit}")
    return [slice(end - length, end) if length <= end else slice(0, 0) for length in lengths[: call.sequences]]


def _cut(call: Call, name: str, entry: int, rows: slice, keys: slice) -> Tensor | None:
    """One sequence's part of a mask or bias, which may be larger than the scores."""
    tensor: Tensor | None = getattr(call, name)
    if tensor is None:
        return None
    shape = list(tensor.shape)
    if tensor.dim() == 2:
        tensor = tensor[:, None, None] if call.decoding else tensor[None, None]
    elif tensor.dim() == 3:
        tensor = tensor[:, None]
    if tensor.shape[2] < rows.stop or tensor.shape[3] < keys.stop:
        call.fail(f"unsupported {name} shape {shape}: it must cover [{rows.stop}, {keys.stop}]")
    return tensor[min(entry, len(tensor) - 1), None, :, rows, keys]


def _attention(call: Call, entry: int, rows: slice, keys: slice) -> Attention:
    layout, at = call.layouts[0], 0 if call.packed else entry
    query = as_bnsd(call.query, layout, call.num_heads)[at, None, :, rows]
    key, value, *rope = (cache.read(entry, keys) for cache in call.caches)
    if call.shared:
        key, value = (
            torch.cat([as_bnsd(shared, layout, key.shape[1])[:, :, : call.shared], own], 2)
            for shared, own in ((call.key_shared_prefix, key), (call.value_shared_prefix, value))
        )
    if rope:
        query = torch.cat([query, as_bnsd(call.query_rope, layout, call.num_heads)[at, None, :, rows]], 3)
        key = torch.cat([key, *rope], 3)
    if call.packed:
        rows, keys = slice(0, query.shape[2]), slice(0, key.shape[2])
    keys = slice(keys.start, keys.start + key.shape[2])
    full = call.sparse_mode in masks.FULL_MASK_MODES
    padded_on_the_left = call.query_padding_size is not None or call.kv_padding_size is not None
    window = masks.window(call.sparse_mode, query.shape[2], key.shape[2], call.pre_tokens, call.next_tokens)
    if call.decoding or call.atten_mask is None or (full and padded_on_the_left):
        window = Window()
    mask = _cut(call, "atten_mask", entry, rows, keys) if full else None
    return Attention(query, key, value, call.scale, window, mask, _cut(call, "pse_shift", entry, rows, keys))


def _attend(call: Call) -> list[Tensor]:
    if call.sparse_mode not in masks.FULL_MASK_MODES:
        masks.expect_triangle(call)
    heads, planned = call.num_heads, call.results[0]
    quantised = planned.dtype == torch.int8
    out = torch.zeros(planned.shape, dtype=torch.float32 if quantised else planned.dtype, device=call.device)
    result = as_bnsd(out, call.layouts[1], heads)
    peak, total = torch.full((2, *result.shape[:3], 1), HIDDEN, dtype=torch.float32, device=call.device)
    if call.decoding:
        queries = [slice(0, 1)] * call.sequences
    else:
        queries = _extents(call, "actual_seq_lengths", call.query_padding_size, result.shape[2], call.packed)
    running = call.packed and call.block_table is None
    extents = _extents(call, call.kv_lengths_name, call.kv_padding_size, call.caches[0].length, running)
    for entry, (rows, keys) in enumerate(zip(queries, extents, strict=True)):
        at = (0 if call.packed else entry, None, slice(None), rows)
        _attention(call, entry, rows, keys).forward(result[at], peak[at], total[at])
    if quantised:
        shape = (heads, 1, -1) if call.quant_scale2.numel() > 1 else (1,)
        result *= call.quant_scale2.reshape(shape)
        if call.quant_offset2 is not None:
            result += call.quant_offset2.reshape(shape)
        out = saturate(out, torch.int8)
    if not call.softmax_lse_flag:
        return [out, peak.new_empty(0)]
    lse = (peak + total.log()).masked_fill_(peak <= HIDDEN / 2, -torch.inf)
    return [out, lse[0].transpose(0, 1) if call.packed else lse]


def _plan_fused(call: Call) -> list[Out]:
    call.kv_lengths_name = "actual_seq_lengths_kv"
    return _plan(call)


operator(
    "npu_fused_infer_attention_score",
    _plan_fused,
    limits="float16 or bfloat16; dense, paged, int8 or int4 keys. Refused: an int8 query, antiquant modes 2 to 5, "
    "and with quantised keys a shared prefix or `key_rope_antiquant_scale`",
)(_attend)


@operator("npu_fused_infer_attention_score.out", None)
def fused_into(call: Call) -> tuple[Tensor, ...]:
    call.require(len(call.out) == 2, "out must be (attention_out, softmax_lse)")
    fused = torch.ops.npu.npu_fused_infer_attention_score.default
    result, lse = fused(**{argument.name: getattr(call, argument.name) for argument in fused._schema.arguments})
    for target, value in zip(call.out, [result, lse] if call.softmax_lse_flag else [result], strict=False):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            call.fail(f"out must hold a {value.dtype} tensor of shape {list(value.shape)}")
        target.copy_(value)
    return tuple(call.out)


def _plan_workspace(call: Call) -> list[Out]:
    _plan_fused(call)
    return [Out([0], torch.uint8)]


@operator(
    "_npu_fused_infer_attention_score_get_max_workspace",
    _plan_workspace,
    limits="Checks the arguments. The workspace is empty, since the card's is not modelled",
)
def max_workspace(call: Call) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=call.device)


def _plan_older_form(call: Call, layouts: tuple[str, ...], **fixed: Any) -> list[Out]:
    call.one_of("input_layout", layouts)
    for name in _ABSENT_FROM_OLDER_FORMS:
        vars(call).setdefault(name, None)
    vars(call).update(fixed, scale=call.scale_value, softmax_lse_flag=False)
    return _plan(call)[:1]


def _plan_prompt(call: Call) -> list[Out]:
    call.expect("key", HALVES if call.query.is_floating_point() else (torch.int8,))
    if call.sparse_mode - _HIGH_PRECISION_MODES in range(5):
        call.sparse_mode -= _HIGH_PRECISION_MODES
    layouts = "BSH", "BSND", "BNSD", "BNSD_BSND", "NSD", "TND"
    return _plan_older_form(call, layouts, kv_lengths_name="actual_seq_lengths_kv")


def _plan_incremental(call: Call) -> list[Out]:
    fixed = {"kv_lengths_name": "actual_seq_lengths", "sparse_mode": 0, "pre_tokens": 0, "next_tokens": 0}
    results = _plan_older_form(call, ("BSH", "BSND", "BNSD"), **fixed)
    call.require(call.decoding, "query must hold one token for each sequence")
    return results


def _result_only(call: Call) -> Tensor:
    return _attend(call)[0]


operator(
    "npu_prompt_flash_attention",
    _plan_prompt,
    limits="With a mask, the default `next_tokens=0` makes it causal. Refused: an int8 query, `padding_mask`",
)(_result_only)

operator(
    "npu_incre_flash_attention",
    _plan_incremental,
    limits="One query token; `actual_seq_lengths` is for the keys. Refused: `padding_mask`",
)(_result_only)
