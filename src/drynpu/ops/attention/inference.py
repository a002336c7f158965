"""Attention for inference: its checks and its formula. `call.names` says what the form in use calls each argument."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.attention import masks
from drynpu.ops.attention.caches import Cache
from drynpu.ops.attention.core import HIDDEN, Attention
from drynpu.ops.attention.layouts import as_bnsd, measure, shape_in, spans
from drynpu.ops.attention.masks import Sparse, Window
from drynpu.ops.attention.names import JOINT_FACTORS
from drynpu.ops.call import HALVES, NO_TILING, Call, Out
from drynpu.ops.packing import saturate

_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "NSD", "TND", "NTD", "TND_NTD", "NTD_TND"),
    *("BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)
_MASK_DTYPES = (torch.bool, torch.int8, torch.uint8)


def check_query(call: Call) -> tuple[int, int, int]:
    """Gives its batch, length and width."""
    if call.input_layout not in _LAYOUTS:
        call.fail(f"input_layout only support {', '.join(_LAYOUTS)}, but got {call.input_layout}")
    source, _, target = call.input_layout.partition("_")
    call.layouts, call.packed = (source, target or source), "T" in source
    if call.query.dtype == torch.int8:
        call.refuse("an int8 query")
    call.expect("query", HALVES)
    heads = call.heads = getattr(call, call.names.heads)
    call.require(heads > 0, f"{call.names.heads} should be greater than 0, but the actual value is {heads}")
    call.kv_heads = call.num_key_value_heads or heads
    if call.kv_heads < 1 or heads % call.kv_heads:
        call.fail(f"{call.names.heads}={heads} must be a positive multiple of num_key_value_heads={call.kv_heads}")
    call.require(call.query.dim() == len(source), f"query's dim should be consistent with that of Layout {source}")
    batch, _, rows, width = measure(call, "query", source, heads, call.names.heads)
    return batch, rows, width


def results(call: Call, batch: int, rows: int, width: int) -> list[Out]:
    dtype = torch.int8 if call.given(call.names.out_scale) else call.query.dtype
    lse = shape_in("TND" if call.packed else "BNSD", batch, call.heads, rows, 1)
    out = Out(shape_in(call.layouts[1], batch, call.heads, rows, width), dtype)
    return [out, Out(lse if getattr(call, call.names.wants_lse) else [0], torch.float32)]


def plan(call: Call) -> list[Out]:
    names, (batch, rows, width) = call.names, check_query(call)
    call.refuse_given("padding_mask")
    unused = "dequant_scale1", "dequant_scale2", "deq_scale1", "deq_scale2", "quant_scale1"
    call.forbids(*unused, when="unless query is int8")
    call.expect("key", (call.query.dtype, torch.int8, torch.int32))
    call.expect("value", (call.key.dtype,))
    call.one_of("sparse_mode", names.sparse_modes)
    call.decoding = not call.packed and rows == 1 and call.query_rope is None
    if call.packed:
        call.needs(names.query_lengths, names.key_lengths, when=f"for input_layout {call.input_layout}")
        call.forbids("query_padding_size", "kv_padding_size", "key_shared_prefix", when="for packed sequences")
    call.sequences = len(getattr(call, names.query_lengths)) if call.packed else batch
    _check_caches(call, call.kv_heads, batch, rows, width)
    _check_masks(call, rows)
    value_width = call.caches[1].width
    if not call.is_nested:
        _check_sizes(call, width, value_width)
    if call.packed:
        _check_totals(call, rows)
    if call.given(names.out_offset):
        call.needs(names.out_scale, when=f"with {names.out_offset}")
    if (scale := getattr(call, names.out_scale)) is not None:
        call.expect(names.out_scale, (torch.float32, torch.bfloat16))
        call.expect_like(names.out_offset, scale)
        fits = scale.numel() == 1 or scale.numel() == call.heads * value_width
        call.require(fits, f"{names.out_scale} must have 1 or N * D elements")
    return results(call, batch, rows, value_width)


def _check_sizes(call: Call, width: int, value_width: int) -> None:
    if call.packed and call.query_rope is None:
        # Reports show this for 256. Servers run it with paging or grouped heads, and run other sizes below it.
        is_plain = call.block_table is None and call.heads == call.kv_heads
        sizes = f"queryD({width}), keyD({width}) and valueD({value_width})"
        allowed = "be same equal 192/128/64, or queryD and keyD equal 192 and valueD equal 128"
        call.require_on_card(
            width <= (192 if is_plain else 256), f"When layout is TND, {sizes} must {allowed}.", NO_TILING
        )
        call.documented("for packed sequences, the head size", width, (64, 128, 192))
    if call.query_rope is not None:
        call.documented("with query_rope, the head size", width, (128, 512))
        call.documented("the head size of query_rope", call.caches[2].width, (64,))
    call.documented("the head size", width, range(1, 513))
    call.documented(call.names.heads, call.heads, range(1, 257))
    if call.block_table is not None:
        call.documented("block_size", call.block_size, range(16, 1025, 16))


def _check_totals(call: Call, tokens: int) -> None:
    total = next((end for end in reversed(getattr(call, call.names.query_lengths)) if end), 0)
    if not call.is_nested and total != tokens:
        said = f"When layout is TND, queryT({tokens}) must be equal to the last element of actualSequenceLengthQ"
        problem = f"{said}({total}): {call.names.query_lengths} must be running totals"
        call.require(total < tokens, problem, NO_TILING)
        call.require_on_card(False, problem, NO_TILING)


def _check_caches(call: Call, kv_heads: int, batch: int, rows: int, width: int) -> None:
    layout = call.layouts[0]
    if call.block_table is not None:
        call.expect_index("block_table", torch.int32, ranks=(2,))
        call.require(len(call.block_table) >= call.sequences, "block_table must have a row for each sequence")
        call.needs(call.names.key_lengths, when="with block_table")
        call.forbids("query_padding_size", "kv_padding_size", "key_shared_prefix", when="with block_table")
    elif call.value.dim() != call.query.dim():
        call.fail("when Page Attention not enabled, value'dim should equal to query's dim!")
    if call.key.is_floating_point():
        factors = (name.format(owner) for owner in ("key", "value") for name in call.names.factors[:2])
        call.forbids(*JOINT_FACTORS[:2], *factors, when="unless key is quantised")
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
        call.expect("query_rope", HALVES, shape_in(layout, batch, call.heads, rows, rope.width))
    call.shared = 0
    if call.key_shared_prefix is not None:
        if key.factors:
            call.refuse("key_shared_prefix with a quantised key")
        length = measure(call, "key_shared_prefix", layout, kv_heads, "num_key_value_heads")[2]
        call.expect("key_shared_prefix", HALVES, shape_in(layout, 1, kv_heads, length, key.width))
        call.expect("value_shared_prefix", HALVES, shape_in(layout, 1, kv_heads, length, value.width))
        call.shared = call.actual_shared_prefix_len[0] if call.actual_shared_prefix_len else length
        call.require(0 <= call.shared <= length, f"actual_shared_prefix_len must be at most {length}")


def _check_masks(call: Call, rows: int) -> None:
    call.expect("pse_shift", (call.query.dtype,), ranks=(4,))
    if (bias := call.pse_shift) is not None:
        call.expect("pse_shift", HALVES, *((count, call.heads, *bias.shape[2:]) for count in (call.sequences, 1)))
    if call.sparse_mode == Sparse.TREE:
        call.needs("atten_mask", when="with sparse_mode=9")
        call.forbids("pse_shift", call.names.out_scale, when="with sparse_mode=9")
        call.expect("atten_mask", _MASK_DTYPES, ranks=(1 if call.packed else 3,))
        if not call.packed:
            call.expect("atten_mask", _MASK_DTYPES, (call.sequences, rows, rows))
        return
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
        if call.decoding and mask.dim() == 4 and mask.shape[1] == call.heads:
            middle = [call.heads]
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


def _trees(call: Call, queries: list[slice]) -> list[Tensor]:
    """For each sequence, which of its new tokens are hidden from which."""
    counts = [rows.stop - rows.start for rows in queries]
    if not call.packed:
        return [mask[:count, :count] for mask, count in zip(call.atten_mask, counts, strict=True)]
    sizes = [count * count for count in counts]
    call.require(len(call.atten_mask) == sum(sizes), f"atten_mask must hold {sum(sizes)} flags: a square a sequence")
    return [mask.reshape(count, count) for mask, count in zip(call.atten_mask.split(sizes), counts, strict=True)]


def _attention(call: Call, entry: int, rows: slice, keys: slice, tree: Tensor | None) -> Attention:
    layout, at = call.layouts[0], 0 if call.packed else entry
    query = as_bnsd(call.query, layout, call.heads)[at, None, :, rows]
    key, value, *rope = (cache.read(entry, keys) for cache in call.caches)
    if call.shared:
        key, value = (
            torch.cat([as_bnsd(shared, layout, key.shape[1])[:, :, : call.shared], own], 2)
            for shared, own in ((call.key_shared_prefix, key), (call.value_shared_prefix, value))
        )
    if rope:
        query = torch.cat([query, as_bnsd(call.query_rope, layout, call.heads)[at, None, :, rows]], 3)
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
    if tree is not None:  # the new tokens are the last keys
        call.require(len(tree) <= key.shape[2], "with sparse_mode=9, a sequence must have a key for each query")
        mask = torch.cat([tree.new_zeros(len(tree), key.shape[2] - len(tree)), tree], 1)[None, None]
    bias, sink = _cut(call, "pse_shift", entry, rows, keys), call.learnable_sink
    scale = getattr(call, call.names.scale)
    return Attention(query, key, value, scale, window, mask, bias, sink=None if sink is None else sink.float())


def attend(call: Call) -> list[Tensor]:
    if call.sparse_mode not in (*masks.FULL_MASK_MODES, Sparse.TREE):
        masks.expect_triangle(call)
    heads, planned = call.heads, call.results[0]
    quantised = planned.dtype == torch.int8
    out = torch.zeros(planned.shape, dtype=torch.float32 if quantised else planned.dtype, device=call.device)
    result = as_bnsd(out, call.layouts[1], heads)
    peak, total = torch.full((2, *result.shape[:3], 1), HIDDEN, dtype=torch.float32, device=call.device)
    if call.decoding:
        queries = [slice(0, 1)] * call.sequences
    else:
        queries = _extents(call, call.names.query_lengths, call.query_padding_size, result.shape[2], call.packed)
    running = call.packed and call.block_table is None
    extents = _extents(call, call.names.key_lengths, call.kv_padding_size, call.caches[0].length, running)
    trees = _trees(call, queries) if call.sparse_mode == Sparse.TREE else [None] * call.sequences
    for entry, (rows, keys, tree) in enumerate(zip(queries, extents, trees, strict=True)):
        at = (0 if call.packed else entry, None, slice(None), rows)
        _attention(call, entry, rows, keys, tree).forward(result[at], peak[at], total[at])
    if quantised:
        scale, offset = getattr(call, call.names.out_scale), getattr(call, call.names.out_offset)
        shape = (heads, 1, -1) if scale.numel() > 1 else (1,)
        result *= scale.reshape(shape)
        if offset is not None:
            result += offset.reshape(shape)
        out = saturate(out, torch.int8)
    if not getattr(call, call.names.wants_lse):
        return [out, peak.new_empty(0)]
    lse = (peak + total.log()).masked_fill_(peak <= HIDDEN / 2, -torch.inf)
    return [out, lse[0].transpose(0, 1) if call.packed else lse]
