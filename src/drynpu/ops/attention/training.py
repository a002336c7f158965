"""`npu_fusion_attention`, its gradient, and their v3 forms, which keep lengths and the random state in tensors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, is_fake

from drynpu.ops import dropout
from drynpu.ops.attention import masks
from drynpu.ops.attention.core import HIDDEN, Attention, Dropout, Gradients
from drynpu.ops.attention.layouts import as_bnsd, measure, shape_in, spans
from drynpu.ops.attention.masks import Sparse, Window
from drynpu.ops.call import FLOATS, INDICES, INNER_ERROR, Call, Out, broadcasts, either, like
from drynpu.ops.registry import Backward, operator

_COPIES = 8  # the card repeats each softmax statistic to fill 32 bytes
_ALIBI_ROWS = 1024
_UNKNOWN = -1  # the seed and offset of a traced call; no real offset is negative
_LENGTHS = ("actual_seq_qlen", "actual_seq_kvlen")

_SAVED = ("query", "key", "value", "pse", "atten_mask", "sink", 0, 1, 2)
_PASSED_ON = (
    *("pse", "atten_mask", "keep_prob", "pre_tockens", "next_tockens", "inner_precise", "prefix", *_LENGTHS),
    *("sparse_mode", "softmax_layout", "sink"),
)


class _Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    rows: int
    keys: int


def _check(call: Call) -> tuple[Out, Out]:
    """Validates what forward and backward share, and describes the result and a statistic."""
    layout = call.input_layout = call.input_layout.upper()
    if layout not in ("BSH", "SBH", "BNSD", "BSND", "TND"):
        call.fail(f"The input_layout should be BSH/SBH/BNSD/BSND/TND(case-insensitive), but got {layout}")
    call.require(call.head_num > 0, f"head_num must > 0, but got {call.head_num}")
    call.require(0 < call.keep_prob <= 1, f"The keep_prob value must be in range of (0, 1], but got {call.keep_prob}")
    modes, span = ((0, 1, 2, 3, 4, 6, 7, 8), "[0,5) or (5,8]") if layout == "TND" else (range(7), "[0,6]")
    if call.sparse_mode not in modes:
        said = f"The sparse_mode value must be in range of {span}"
        call.fail(f"{said}: sparse_mode must be {either(modes)}, but got {call.sparse_mode}")
    call.require(call.softmax_layout in ("", "TND"), "only supported softmax_layout=TND")
    if call.softmax_layout and layout != "TND":
        call.fail("softmax_layout=TND only supported when input_layout_str=TND")
    call.refuse_given("padding_mask")
    for name in ("query", "key", "value"):
        if (rank := getattr(call, name).dim()) not in (3, 4):
            call.fail(f"The shapes of the input {name} should be 3 or 4 dimensional, but got {rank}-dimensional")
    call.expect("query", FLOATS)
    for name in ("key", "value"):
        call.expect(name, (call.query.dtype,), ranks=(call.query.dim(),))

    batch, heads, rows, width = measure(call, "query", layout, call.head_num, "head_num")
    call.require(width > 0, "query must have a head size of at least 1")
    kv_heads = call.key.shape[-1] // width if "H" in layout else call.key.shape[layout.index("N")]
    if kv_heads == 0 or heads % kv_heads:
        call.fail(f"head_num={heads} must be a multiple of the {kv_heads} heads of key")
    keys = measure(call, "key", layout, kv_heads, "key's")[2]
    value_width = measure(call, "value", layout, kv_heads, "key's")[3]
    call.expect("key", FLOATS, shape_in(layout, batch, kv_heads, keys, width))
    call.expect("value", FLOATS, shape_in(layout, batch, kv_heads, keys, value_width))
    call.require_on_card(value_width <= width, "the head size of value must not exceed that of key")
    call.documented("the head size", width, range(1, 769))
    call.documented("head_num", heads, range(1, 257))
    call.expect("sink", (torch.float32,), [heads])
    call.sizes = sizes = _Sizes(batch, heads, kv_heads, rows, keys)
    if layout == "TND":
        _check_packed(call, sizes)
    else:
        _check_batched(call, sizes)
    if call.atten_mask is not None and call.sparse_mode in (Sparse.PREFIX, Sparse.COMPRESSED_PREFIX):
        count = len(call.actual_seq_qlen) if layout == "TND" else batch
        call.require(len(call.prefix or ()) == count, f"prefix must have one length for each of the {count} sequences")
    statistic = (rows, heads, _COPIES) if layout == "TND" else (batch, heads, rows, _COPIES)
    return Out(shape_in(layout, batch, heads, rows, value_width), call.query.dtype), Out(statistic, torch.float32)


def _check_mask(call: Call, *full_shapes: tuple[int, ...], ranks: tuple[int, ...] = (2, 4)) -> None:
    shapes = (
        full_shapes if call.sparse_mode in masks.FULL_MASK_MODES else masks.compressed_shapes(call.sparse_mode)[::2]
    )
    call.expect("atten_mask", (torch.bool, torch.uint8))
    if (mask := call.atten_mask) is None:
        return
    if mask.dim() in ranks and (not shapes or any(mask.dim() == len(each) and mask.shape == each for each in shapes)):
        return
    problem = f"get unsupported atten_mask shape {list(mask.shape)}: it must be {either(shapes) if shapes else '2-D'}"
    # A mask that torch would broadcast has a meaning.
    is_full = full_shapes and call.sparse_mode in masks.FULL_MASK_MODES
    call.require(is_full and mask.dim() != 3 and broadcasts(mask.shape, shapes[0]), problem, INNER_ERROR)
    call.require_on_card(False, problem, INNER_ERROR)
    call.atten_mask = mask.expand(shapes[0])


def _check_batched(call: Call, sizes: _Sizes) -> None:
    batch, heads, _, rows, keys = sizes
    shapes = (batch, heads, rows, keys), (batch, 1, rows, keys), (1, 1, rows, keys), (rows, keys)
    _check_mask(call, *(shapes[:2] if call.sparse_mode == Sparse.PREFIX else shapes))
    if call.pse is not None:
        biases = [(batch, heads, rows, keys), (batch, heads, 1, keys), (1, heads, rows, keys)]
        if rows > _ALIBI_ROWS and rows == keys:
            biases += [(batch, heads, _ALIBI_ROWS, keys), (1, heads, _ALIBI_ROWS, keys)]
        call.expect("pse", (call.query.dtype,), *biases)


def _check_packed(call: Call, sizes: _Sizes) -> None:
    for name in _LENGTHS:
        if isinstance(getattr(call, name), Tensor):
            call.expect(name, INDICES, ranks=(1,))
    if not all(map(call.given, _LENGTHS)) or not 0 < len(call.actual_seq_qlen) == len(call.actual_seq_kvlen):
        call.fail("for TND, the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty")
    _check_mask(call, ranks=(2,) if call.sparse_mode in masks.FULL_MASK_MODES else (2, 4))
    if call.sparse_mode in (Sparse.BAND_LAST, Sparse.BAND_FIRST):
        call.forbids("pse", when="with sparse_mode 7 or 8")
    if call.pse is not None:
        if call.pse.dim() != 4:
            call.refuse("for TND, a pse other than the ALiBi table [B or 1, N, 1024, Skv]")
        longest = call.pse.shape[3]
        heights = _ALIBI_ROWS, min(longest, _ALIBI_ROWS)
        counts = 1, len(call.actual_seq_qlen)
        call.expect("pse", (call.query.dtype,), *((b, sizes.heads, h, longest) for b in counts for h in heights))


class _Part(NamedTuple):
    """Sequences that are computed together: a whole batch, or one of a packed input."""

    index_in_call: int
    batch: slice
    rows: slice
    keys: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.keys.stop - self.keys.start


def _parts(call: Call) -> list[_Part]:
    batch, _, _, rows, keys = call.sizes
    if call.input_layout == "TND":
        query_ends, key_ends = (
            ends if isinstance(ends := getattr(call, name), list) else ends.tolist() for name in _LENGTHS
        )
        pairs = zip(spans(call, _LENGTHS[0], query_ends, rows), spans(call, _LENGTHS[1], key_ends, keys), strict=True)
        return [_Part(index, slice(0, 1), *pair) for index, pair in enumerate(pairs)]
    if call.sparse_mode == Sparse.COMPRESSED_PREFIX:
        return [_Part(index, slice(index, index + 1), slice(0, rows), slice(0, keys)) for index in range(batch)]
    return [_Part(0, slice(0, batch), slice(0, rows), slice(0, keys))]


def _score_count(call: Call, parts: list[_Part]) -> int:
    return sum(call.head_num * (part.batch.stop - part.batch.start) * part.shape[0] * part.shape[1] for part in parts)


def _window(call: Call, part: _Part, parts: list[_Part]) -> Window:
    if call.atten_mask is None:  # the card then computes everything, whatever the mode
        return Window()
    mode = call.sparse_mode
    if mode in (Sparse.BAND_LAST, Sparse.BAND_FIRST):
        ordered = reversed(parts) if mode == Sparse.BAND_LAST else iter(parts)
        mode = Sparse.BAND if part is next((other for other in ordered if other.shape[0]), None) else mode
    prefix = call.prefix[part.index_in_call] if mode == Sparse.COMPRESSED_PREFIX else 0
    return masks.window(mode, *part.shape, call.pre_tockens, call.next_tockens, prefix)


def _full_mask(call: Call, part: _Part) -> Tensor | None:
    mask: Tensor | None = call.atten_mask
    if mask is None or call.sparse_mode not in masks.FULL_MASK_MODES:
        return None
    if mask.shape[-2] < part.shape[0] or mask.shape[-1] < part.shape[1]:
        call.fail(f"get unsupported atten_mask shape {list(mask.shape)}: a sequence needs {list(part.shape)}")
    return mask if mask.dim() == 4 else mask[None, None]


def _bias_of(call: Call, part: _Part, bias: Tensor | None) -> Tensor | None:
    if bias is None or len(bias) == 1:
        return bias
    return bias[part.index_in_call][None] if call.input_layout == "TND" else bias[part.batch]


def _attentions(call: Call, parts: list[_Part], scale: float, bits: Tensor | None) -> Iterator[tuple[_Part, Attention]]:
    if call.atten_mask is not None and call.sparse_mode not in masks.FULL_MASK_MODES:
        masks.expect_triangle(call)
    layout, (_, heads, kv_heads, rows, _) = call.input_layout, call.sizes
    query = as_bnsd(call.query, layout, heads)
    key, value = as_bnsd(call.key, layout, kv_heads), as_bnsd(call.value, layout, kv_heads)
    compressed = call.pse is not None and (layout == "TND" or call.pse.shape[2] not in (1, rows))
    first_bit = 0
    for part in parts:
        if compressed and not (part.shape[0] == part.shape[1] <= call.pse.shape[3] and call.given("atten_mask")):
            call.fail("a compressed pse needs a causal atten_mask, and equal query and key lengths that it covers")
        yield (
            part,
            Attention(
                query[part.batch, :, part.rows],
                key[part.batch, :, part.keys],
                value[part.batch, :, part.keys],
                scale,
                _window(call, part, parts),
                mask=_full_mask(call, part),
                bias=_bias_of(call, part, call.pse),
                bias_scale=scale,
                compressed_bias=compressed,
                sink=call.sink,
                dropout=None if bits is None else Dropout(bits, first_bit, call.keep_prob),
            ),
        )
        first_bit += _score_count(call, [part])


def _statistic_of(call: Call, part: _Part, statistic: Tensor) -> Tensor:
    if call.input_layout != "TND":
        return statistic[part.batch]
    if call.softmax_layout == "TND":
        return statistic[part.rows].transpose(0, 1)[None]
    # Despite the shape, each sequence's numbers are stored head by head.
    return statistic[part.rows].view(1, call.head_num, part.shape[0], _COPIES)


def _forward(call: Call, seed: int, offset: int, bits: Tensor | None = None) -> tuple[list[Tensor], int]:
    parts = _parts(call)
    count = _score_count(call, parts)
    if call.keep_prob == 1:
        bits = None
    elif bits is None:
        bits = dropout.make_mask(count, 1 - call.keep_prob, seed, offset, call.device)
    else:
        call.require(bits.numel() * 8 >= count, f"dropout_mask must hold {count} bits, but has {bits.numel() * 8}")
    out, peak, total, unused = call.allocate()[:4]
    out.zero_(), peak.fill_(HIDDEN), total.fill_(1)
    result = as_bnsd(out, call.input_layout, call.head_num)
    for part, attention in _attentions(call, parts, call.scale, bits):
        statistics = _statistic_of(call, part, peak), _statistic_of(call, part, total)
        attention.forward(result[part.batch, :, part.rows], *statistics)
    return [out, peak, total, unused], count


def _backward(call: Call, seed: int, offset: int) -> list[Tensor]:
    parts, layout, (_, heads, kv_heads, _, _) = _parts(call), call.input_layout, call.sizes
    bits = None
    if call.keep_prob < 1:
        bits = dropout.make_mask(_score_count(call, parts), 1 - call.keep_prob, seed, offset, call.device)
    dq, dk, dv, dpse, dsink = call.allocate(zeroed=True)
    dpse = dpse.float()
    dout, out, dquery = (as_bnsd(tensor, layout, heads) for tensor in (call.dy, call.attention_in, dq))
    dkey, dvalue = as_bnsd(dk, layout, kv_heads), as_bnsd(dv, layout, kv_heads)
    statistics = call.softmax_max.contiguous(), call.softmax_sum.contiguous()
    for part, attention in _attentions(call, parts, call.scale_value, bits):
        rows, keys = (part.batch, slice(None), part.rows), (part.batch, slice(None), part.keys)
        dbias = None if call.pse is None else _bias_of(call, part, dpse)
        peak, total = (_statistic_of(call, part, statistic)[..., :1] for statistic in statistics)
        into = Gradients(dquery[rows], dkey[keys], dvalue[keys], dbias, dsink)
        attention.backward(dout[rows], out[rows], peak, total, into)
    return [dq, dk, dv, dpse, dsink]


def _plan_tensors(call: Call) -> list[Out]:
    out, statistic = _check(call)
    return [out, statistic, statistic, Out([0], out.dtype)]


def _draws_its_state(call: Call) -> bool:
    return bool(call.keep_prob < 1 and call.dropout_mask is None and call.seed == 0)


def _plan(call: Call) -> list[Any]:
    tensors = _plan_tensors(call)
    call.expect("dropout_mask", (torch.uint8,), ranks=(1,))
    is_seeded = call.keep_prob < 1 and call.dropout_mask is None and call.seed != 0
    call.differs(is_seeded, "seed and offset are replaced by the generator's, unless dropout_mask is given")
    state = (_UNKNOWN, _UNKNOWN) if _draws_its_state(call) else (call.seed, call.offset)
    return [*tensors, *state, _score_count(call, _parts(call))]


def _gradients(call: Call, dy: Tensor, grad: str) -> dict[str, Tensor | None]:
    out, peak, total, _, seed, offset = call.results[:6]
    backward = getattr(torch.ops.npu, grad)
    taken = {argument.name for argument in backward.default._schema.arguments}  # fewer in older releases
    found = backward(
        *(call.query, call.key, call.value, dy, call.head_num, call.input_layout),
        **{name: getattr(call, name) for name in _PASSED_ON if name in taken},
        softmax_max=peak,
        softmax_sum=total,
        attention_in=out,
        scale_value=call.scale,
        seed=seed,
        offset=offset,
    )
    return dict(zip(("query", "key", "value", "pse", "sink"), found, strict=False))


def _trace_dropout_as_v3(call: Call) -> tuple[Any, ...] | None:
    """A graph would freeze the int seed and offset, and its backward would drop other elements than its forward."""
    if not (_draws_its_state(call) and is_fake(call.query)):
        return None
    if not hasattr(torch.ops.npu, "npu_fusion_attention_v3"):  # in older releases, where this breaks the graph
        raise DataDependentOutputException(torch.ops.npu.npu_fusion_attention.default)
    options = {name: getattr(call, name) for name in _PASSED_ON}
    options.update({name: torch.tensor(options[name], device="cpu") for name in _LENGTHS if call.given(name)})
    tensors = call.query, call.key, call.value
    results = torch.ops.npu.npu_fusion_attention_v3(
        *tensors, call.head_num, call.input_layout, scale=call.scale, **options
    )
    return *results[:4], *call.results[4:]


@operator(
    "npu_fusion_attention",
    _plan,
    backward=Backward(partial(_gradients, grad="npu_fusion_attention_grad"), _SAVED),
    detour=_trace_dropout_as_v3,
    limits="See [Attention](#attention). Refused: `padding_mask`; for TND, a `pse` other than an ALiBi table",
)
def fusion_attention(call: Call) -> list[Any]:
    seed, offset = dropout.draw_state(call.device) if _draws_its_state(call) else (call.seed, call.offset)
    tensors, count = _forward(call, seed, offset, call.dropout_mask)
    return [*tensors, seed, offset, count]


@operator(
    "npu_fusion_attention_v3",
    lambda call: [*_plan_tensors(call), *[Out([1], torch.int64, on_host=True)] * 2],
    backward=Backward(partial(_gradients, grad="npu_fusion_attention_grad_v3"), (*_SAVED, *_LENGTHS, 4, 5)),
    host_arguments=_LENGTHS,
    limits="Lengths, seed and offset are CPU tensors",
)
def fusion_attention_v3(call: Call) -> list[Tensor]:
    state = dropout.draw_state(call.device) if call.keep_prob < 1 else (0, 0)
    return [*_forward(call, *state)[0], *(torch.tensor([number], device="cpu") for number in state)]


def _plan_grad(call: Call) -> list[Out]:
    out, statistic = _check(call)
    call.needs("softmax_max", "softmax_sum", "attention_in")
    for name, expected in (("dy", out), ("attention_in", out), ("softmax_max", statistic), ("softmax_sum", statistic)):
        call.expect(name, (expected.dtype,), expected.shape)
    if call.keep_prob < 1:
        call.needs("seed", "offset", when="with keep_prob below 1")
        if isinstance(call.offset, int) and call.offset == _UNKNOWN:
            call.fail("compiled code cannot return dropout's seed and offset as ints: use npu_fusion_attention_v3")
    dpse = Out([0], out.dtype) if call.pse is None else like(call.pse)
    dsink = Out([0 if call.sink is None else call.head_num], torch.float32)
    return [like(call.query), like(call.key), like(call.value), dpse, dsink]


@operator(
    "npu_fusion_attention_grad",
    _plan_grad,
    limits="Needs `softmax_max`, `softmax_sum` and `attention_in`, and uses them as given",
)
def fusion_attention_grad(call: Call) -> list[Tensor]:
    return _backward(call, call.seed, call.offset)


@operator("npu_fusion_attention_grad_v3", _plan_grad, host_arguments=(*_LENGTHS, "seed", "offset"))
def fusion_attention_grad_v3(call: Call) -> list[Tensor]:
    return _backward(call, int(call.seed), int(call.offset)) if call.keep_prob < 1 else _backward(call, 0, 0)
