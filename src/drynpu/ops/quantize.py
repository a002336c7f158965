"""From floats to int8 and packed int4, and the packed scales that the quantised matmuls take."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops import packing
from drynpu.ops.call import FLOATS, HALVES, UP_TO_8D, Call, Out, like
from drynpu.ops.dtypes import dtype_argument
from drynpu.ops.formats import Format, is_tiled
from drynpu.ops.registry import operator
from drynpu.state.formats import set_format

_STORED_AS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def quantised(call: Call, name: str, dtype: torch.dtype) -> Out:
    x = getattr(call, name)
    if dtype != torch.quint4x2:
        return like(x, dtype)
    if x.shape[-1] % packing.INT4_PER_WORD:
        call.fail(f"Input shape last dim must be divded by 8 when int4 quantization, but {name} has {x.shape[-1]}")
    return Out((*x.shape[:-1], x.shape[-1] // packing.INT4_PER_WORD), torch.int32)


def _plan_quantize(call: Call) -> list[Out]:
    x = call.self
    call.expect("self", FLOATS, ranks=UP_TO_8D)
    if call.div_mode:
        dtype = dtype_argument(
            call, "dtype", (*_STORED_AS, *_STORED_AS.values()), "Param (dtype) must be Int8, UInt8, Int32"
        )
        axis = call.dimension("axis", x) if call.scales.numel() != 1 else 0
        call.expect("zero_points", (torch.int8, torch.uint8, torch.int32, *FLOATS), call.scales.shape)
    else:
        dtype = dtype_argument(call, "dtype", (torch.qint8, torch.int8, torch.quint4x2, torch.int32))
        dtype = torch.quint4x2 if dtype == torch.int32 else dtype
        call.require(call.axis >= -min(2, x.dim()), f"axis must be -1 or -2, but got {call.axis}")
        axis = x.dim() + min(call.axis, -1)
        call.expect("zero_points", (call.scales.dtype,), call.scales.shape)
    call.factor_shape = [size if index == axis else 1 for index, size in enumerate(x.shape)]
    call.expect("scales", FLOATS, [x.shape[axis]], [1], [], call.factor_shape, [1] * x.dim())
    assert dtype is not None
    call.target = _STORED_AS.get(dtype, dtype)
    return [quantised(call, "self", call.target)]


@operator(
    "npu_quantize",
    _plan_quantize,
    limits="To int8, uint8 or int32; with `div_mode=False`, to int8 or packed int4, along axis -1 or -2",
)
def quantize(call: Call) -> Tensor:
    shape = call.factor_shape if call.scales.numel() != 1 else []
    scales = call.scales.float().reshape(shape)
    values = call.self.float() / scales if call.div_mode else call.self.float() * scales
    if call.zero_points is not None:
        values += call.zero_points.reshape(shape)
    return packing.saturate(values, call.target)


def quantise_rows(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Symmetric quantisation of float32 rows, each with its own scale."""
    scale = values.abs().amax(-1, keepdim=True) / (127 if dtype == torch.int8 else 7)
    return packing.saturate(values / scale.masked_fill(scale == 0, 1), dtype), scale.squeeze(-1)


def dynamic_target(call: Call, name: str) -> torch.dtype:
    dtype = dtype_argument(call, name, (torch.int8, torch.quint4x2, torch.int4))  # type: ignore[attr-defined]
    return torch.int8 if dtype in (None, torch.int8) else torch.quint4x2


def _plan_dynamic_quant(call: Call) -> list[Out]:
    x = call.input
    call.require(x.dim() > 1, "Input shape dim should be greater than 1")
    call.expect("input", HALVES, ranks=UP_TO_8D)
    if call.quant_mode != "pertoken":
        call.refuse(f"quant_mode={call.quant_mode!r}, which is for other chips,")
    if call.dst_type_max:
        call.refuse("dst_type_max, which is for other chips,")
    call.expect_index("group_index", torch.int32, ranks=(1,))
    if call.group_index is not None:
        call.needs("smooth_scales", when="with group_index")
    groups = () if call.group_index is None else call.group_index.shape
    call.expect("smooth_scales", HALVES, (*groups, x.shape[-1]))
    call.target = dynamic_target(call, "dst_type")
    return [quantised(call, "input", call.target), Out(x.shape[:-1], torch.float32)]


@operator(
    "npu_dynamic_quant",
    _plan_dynamic_quant,
    limits="float16 or bfloat16, to int8 or packed int4, by token. Refused: other `quant_mode`s, `dst_type_max`",
)
def dynamic_quant(call: Call) -> tuple[Tensor, Tensor]:
    values, smooth = call.input.float(), call.smooth_scales
    if call.group_index is not None:
        ends, rows = call.group_index.tolist(), values.shape[:-1].numel()
        if [0, *ends] != sorted([0, *ends]) or ends[-1:] != [rows]:
            call.fail(f"group_index must be running totals that end at the {rows} rows of input, but got {ends}")
        group = torch.bucketize(torch.arange(rows, dtype=torch.int32, device=call.device), call.group_index, right=True)
        smooth = smooth[group].view(values.shape)
    return quantise_rows(values if smooth is None else values * smooth, call.target)


def _plan_trans_quant_param(call: Call) -> list[Out]:
    scale, offset = call.scale, call.offset
    call.one_of("round_mode", (0, 1))
    call.expect("scale", (torch.float32,), ranks=(1, 2))
    call.expect("offset", (torch.float32,), ranks=(1, 2))
    if offset is None:
        return [like(scale, torch.int64)]
    columns = offset.shape[-1] if scale.dim() == 1 and len(scale) == 1 else scale.shape[-1]
    call.expect("scale", (torch.float32,), [1], [columns], [1, columns])
    call.expect("offset", (torch.float32,), [1], [columns], [1, columns])
    return [Out((*scale.shape[:-1], columns), torch.int64)]


@operator(
    "npu_trans_quant_param", _plan_trans_quant_param, limits="The card's bit layout: a 19-bit scale and a 9-bit offset"
)
def trans_quant_param(call: Call) -> Tensor:
    return packing.pack_scale(
        call.scale.float(), None if call.offset is None else call.offset.flatten(), call.round_mode == 1
    )


def _plan_int4pack(call: Call) -> list[Out]:
    weight = call.weight
    call.require_on_card(weight.is_contiguous(), "weight should be contiguous")
    call.require(weight.dim() in (2, 3), f"weight shape only support dim num 2/3, but it is {weight.dim()}")
    if weight.dtype != torch.int32:
        call.fail(f"weight dtype only support int32 and float32, the second on later chips, but it is {weight.dtype}")
    call.require_on_card(weight.numel() > 0, "weight dim should be greater than 0")
    if weight.shape[-1] % packing.INT4_PER_WORD:
        call.fail(f"weight last dim should be the multiple of 8, but it is {weight.shape[-1]}")
    return [quantised(call, "weight", torch.quint4x2)]


@operator(
    "npu_convert_weight_to_int4pack",
    _plan_int4pack,
    limits="Contiguous int32. Keeps the low 4 bits of each number, eight to a word, the first lowest",
)
def convert_weight_to_int4pack(call: Call) -> Tensor:
    words = packing.pack_int4(call.weight)
    if is_tiled(call.weight):
        set_format(words, Format.FRACTAL_NZ)
    return words
