"""Matmuls on quantised operands. Integer sums are exact; the rest is float32."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops import packing
from drynpu.ops.call import BAD_PARAMETER, FLOATS, HALVES, Call, Out
from drynpu.ops.dtypes import dtype_argument, expect_no_reinterpretation
from drynpu.ops.formats import is_tiled
from drynpu.ops.packing import PACKED_SCALES
from drynpu.ops.registry import operator

INTEGERS = (torch.int8, torch.int32)  # int32 holds eight int4
SCALES = (torch.float32, torch.bfloat16, *PACKED_SCALES)
A8W4_SHIFT = 8  # the card multiplies int4 weights by x - 8; the caller's offset puts the rest back


def scaled_product(
    left: Tensor, right: Tensor, scale: Tensor | None, by_row: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """An int32 bias is added before the scales, and a float one after. The result is not yet rounded."""
    product = packing.integer_matmul(left, right)
    if bias is not None and bias.dtype == torch.int32:
        product, bias = product.add_(bias), None
    if dtype == torch.int32 or scale is None:
        return product
    factor, offset = packing.unpack_scale(scale)
    result = product.float().mul_(factor)
    if by_row is not None:
        result *= by_row.reshape(-1, 1)
    if offset is not None and dtype == torch.int8:
        result += offset
    return result if bias is None else result.add_(bias)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return packing.saturate(values, dtype) if dtype == torch.int8 else values


def _check_by_group(call: Call, rows: int, terms: int, columns: int) -> None:
    call.expect("x1", INTEGERS, ranks=(2,))
    call.expect("x2", (torch.int32,), ranks=(2,))
    call.needs("offset", "pertoken_scale", when="with a scale for each group")
    call.forbids("bias", when="with a scale for each group")
    groups = len(call.scale)
    call.require(groups > 0 and terms % groups == 0, f"the {groups} rows of scale must divide k={terms}")
    call.expect("scale", SCALES, (groups, columns))
    call.expect("pertoken_scale", (torch.float32,), (rows, 1), (rows,))
    if call.x1.dtype == torch.int8:
        call.expect("offset", (torch.float32,), (columns,))
    else:
        call.expect("offset", (torch.float16,), call.scale.shape)
    if (sizes := call.group_sizes) and (max(sizes[:2]) > 1 or sizes[2] not in (0, terms // groups)):
        call.fail(f"group_sizes must be [0, 0, {terms // groups}] for this scale, but got {sizes}")
    call.require(call.target in HALVES, "output_dtype must be float16 or bfloat16 with a scale for each group")


def _check_by_column(call: Call, batch: tuple[int, ...], rows: int, columns: int) -> None:
    call.expect("x2", (call.x1.dtype,))
    if any(call.group_sizes or ()):
        call.refuse("group_sizes without int4 weights and a 2-D scale, which is for other chips,")
    call.expect("scale", SCALES, (1,), (columns,), (1, columns))
    call.expect("offset", (torch.float32,), (1,), (columns,))
    call.expect("pertoken_scale", (torch.float32,), (rows,), (rows, 1))
    if call.pertoken_scale is not None:
        call.require_on_card(call.pertoken_scale.dim() == 1, "pertoken_scale should be 1 dimensional", BAD_PARAMETER)
    call.expect("bias", (torch.int32, *FLOATS), (columns,), *([(*batch, 1, columns)] if len(batch) == 1 else []))
    if call.target != torch.int8:
        call.forbids("offset", when="unless output_dtype is int8")
    if call.target not in HALVES:
        call.forbids("pertoken_scale", when="unless output_dtype is float16 or bfloat16")
        call.expect("bias", (torch.int32,))
    if call.target in (torch.bfloat16, torch.int32):
        call.expect("scale", (torch.float32, torch.bfloat16))
    else:
        call.expect("scale", (torch.float32,) if call.given("pertoken_scale") else (torch.float32, *PACKED_SCALES))


def _plan_quant_matmul(call: Call) -> list[Out]:
    for name in ("x1", "x2"):
        call.require(2 <= (rank := getattr(call, name).dim()) <= 6, f"{name} dim num should be 2 ~ 6, but is {rank}")
        call.expect(name, INTEGERS)
    if sizes := call.group_sizes:
        call.require(len(sizes) == 3, f"group_sizes only support input with three elements, but got {len(sizes)}")
        call.require(0 <= min(sizes) <= max(sizes) <= 65535, "group param value must conform to range [0, 65535]")
    call.expect_short_rows("x1", "x2")
    call.expect("scale", SCALES, ranks=(1, 2))
    call.refuse_given("y_scale")
    expect_no_reinterpretation(
        call, x1_dtype=call.x1, x2_dtype=call.x2, scale_dtype=call.scale, pertoken_scale_dtype=call.pertoken_scale
    )
    call.target = dtype_argument(call, "output_dtype", (torch.int8, *HALVES, torch.int32)) or torch.int8
    (*left, rows, terms), (*right, inner, columns) = packing.matrix_shape(call.x1, -1), packing.matrix_shape(call.x2)
    call.require(terms == inner, f"x1 has k={terms}, but x2 has k={inner}")
    if any(a != b and a != 1 and b != 1 for a, b in zip(left[::-1], right[::-1], strict=False)):
        call.fail(f"the x1 shape and x2 shape not supported for broadcast: their batches are {left} and {right}")
    batch = tuple(torch.broadcast_tensors(*(torch.empty(shape, device="meta") for shape in (left, right)))[0].shape)
    call.by_group = call.x2.dtype == torch.int32 and call.scale.dim() == 2 and call.given("offset")
    if call.by_group:
        _check_by_group(call, rows, terms, columns)
    else:
        _check_by_column(call, batch, rows, columns)
    return [Out((*batch, rows, columns), call.target)]


@operator(
    "npu_quant_matmul",
    _plan_quant_matmul,
    limits="int8 or packed int4; `scale` is never float16; `pertoken_scale` is 1-D. Refused: `y_scale`",
)
def quant_matmul(call: Call) -> Tensor:
    left, right = packing.matrix_of(call.x1, -1), packing.matrix_of(call.x2)
    if not call.by_group:
        result = scaled_product(left, right, call.scale, call.pertoken_scale, call.bias, call.target)
        return rounded(result if call.offset is None else result + call.offset, call.target)
    scale, group = packing.unpack_scale(call.scale)[0], len(right) // len(call.scale)
    if call.x1.dtype == torch.int8:
        result = (left.float() - A8W4_SHIFT) @ packing.dequantise(right, scale, None, group) + call.offset
    else:
        result = left.float() @ packing.dequantise(right, scale, -call.offset, group)
    return result.mul_(call.pertoken_scale.reshape(-1, 1))


def _plan_weight_quant(call: Call) -> list[Out]:
    x, group = call.x, call.antiquant_group_size
    for name in ("x", "weight"):
        call.require(getattr(call, name).dim() > 1, f"{name} shape do not support dim num less than 2")
    call.expect("x", HALVES, ranks=(2,))
    call.expect("weight", INTEGERS, ranks=(2,))
    expect_no_reinterpretation(call, weight_dtype=call.weight)
    terms, columns = packing.matrix_shape(call.weight)
    call.require(x.shape[1] == terms, f"The k of x and weight should be equal, but are {x.shape[1]} and {terms}")
    problem = "antiquant_group_size can be either 0 or a multiple of 32 within the range 32 to weight_k_dim - 1."
    call.require(group >= 0, problem)
    call.require_on_card(group == 0 or (group % 32 == 0 and group < terms), problem)
    if not call.is_nested and call.weight.dtype == torch.int32 and is_tiled(call.weight):
        problem = f"for int4 weights in FRACTAL_NZ, antiquantGroupSize should be 128 or 64, but is {group}"
        call.require_on_card(group in (0, 64, 128), problem, BAD_PARAMETER)
    call.require_on_card(
        call.inner_precise in (0, 1), f"inner_precise only support 0 or 1, but is {call.inner_precise}"
    )
    call.expect_short_rows("x", "weight")
    by_column = (1,), (1, 1), (columns,), (1, columns)
    call.expect(
        "antiquant_scale", (x.dtype, *PACKED_SCALES), *([(-(-terms // group), columns)] if group else by_column)
    )
    packed = call.antiquant_scale.dtype in PACKED_SCALES
    call.expect("antiquant_offset", (torch.int32 if packed else x.dtype,), call.antiquant_scale.shape)
    call.expect("bias", (torch.float16 if x.dtype == torch.float16 else torch.float32,), *by_column[2:])
    call.expect("quant_scale", (torch.float32, *PACKED_SCALES), *by_column)
    if call.quant_offset is not None:
        call.require(call.given("quant_scale"), "quant_offset cannot exist in isolation from quant_scale")
        call.expect("quant_offset", (torch.float32,), call.quant_scale.shape)
    return [Out((x.shape[0], columns), x.dtype if call.quant_scale is None else torch.int8)]


@operator(
    "npu_weight_quant_batchmatmul",
    _plan_weight_quant,
    limits="2-D; int8 or packed int4 weights, scaled by tensor, column or group to the dtype of `x`",
)
def weight_quant_batchmatmul(call: Call) -> Tensor:
    scale = packing.unpack_scale(call.antiquant_scale)[0]
    weight, group = packing.matrix_of(call.weight), call.antiquant_group_size
    weight = packing.dequantise(weight, scale, call.antiquant_offset, group, call.x.dtype)
    result: Tensor = call.x.float() @ weight
    if call.bias is not None:
        result += call.bias
    if call.quant_scale is None:
        return result
    scale, packed_offset = packing.unpack_scale(call.quant_scale)
    result *= scale
    for offset in (packed_offset, call.quant_offset):
        if offset is not None:
            result += offset
    return packing.saturate(result, torch.int8)
