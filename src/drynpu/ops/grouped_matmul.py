"""One matmul for each expert, with the rows (or, for weight gradients, the inner axis) cut by `group_list`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drynpu.ops import packing
from drynpu.ops.activations import quick_gelu
from drynpu.ops.call import FLOATS, HALVES, Call, Out
from drynpu.ops.dtypes import dtype_argument, expect_no_reinterpretation
from drynpu.ops.quant_matmul import A8W4_SHIFT, INTEGERS, SCALES, rounded, scaled_product
from drynpu.ops.registry import operator

_UNGROUPED, _BY_ROWS, _BY_TERMS = -1, 0, 2
_RUNNING_TOTALS, _COUNTS, _PAIRS = 0, 1, 2
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    1: F.relu,
    2: partial(F.gelu, approximate="tanh"),
    4: quick_gelu,
    5: F.silu,
}
_FOR_EACH_WEIGHT = ("bias", "scale", "antiquant_scale", "antiquant_offset")


def _check_dtypes(call: Call) -> torch.dtype:
    """Gives the result's dtype."""
    x, weight = call.x[0], call.weight[0]
    call.expect("x", (*FLOATS, *INTEGERS), ranks=range(2, 7))
    call.expect("x", (x.dtype,))
    call.expect("weight", (x.dtype,) if x.dtype in (torch.float32, torch.int32) else (x.dtype, *INTEGERS), ranks=(2, 3))
    call.expect("weight", (weight.dtype,), ranks=(weight.dim(),))
    call.refuse_given("offset", "activation_input", "activation_quant_scale", "activation_quant_offset")
    call.one_of("act_type", (0, *_ACTIVATIONS))
    if x.is_floating_point():
        call.forbids("scale", "per_token_scale", when="unless x is quantised")
        call.require(not call.act_type, "act_type must be 0 unless x is quantised")
        call.expect("bias", (torch.float16,) if x.dtype == torch.float16 else (torch.float32, x.dtype))
        if not weight.is_floating_point():
            call.needs("antiquant_scale", when="for a quantised weight")
            for name in ("antiquant_scale", "antiquant_offset"):
                call.expect(name, (x.dtype,))
    if not x.is_floating_point() or weight.is_floating_point():
        call.forbids("antiquant_scale", "antiquant_offset", when="unless weight alone is quantised")
    allowed = (x.dtype,) if x.is_floating_point() else (torch.int8, *HALVES, torch.int32)
    dtype: torch.dtype = dtype_argument(call, "output_dtype", allowed) or x.dtype
    if not x.is_floating_point():
        if dtype != torch.int32:
            call.needs("scale", when="for a quantised x")
        if dtype not in HALVES:
            call.forbids("per_token_scale", when="unless output_dtype is float16 or bfloat16")
        call.expect("scale", SCALES)
        call.expect("bias", (torch.int32, *FLOATS) if dtype in HALVES else (torch.int32,))
        call.expect("per_token_scale", (torch.float32,))
    return dtype


def _check_factors(call: Call, stack: tuple[int, ...]) -> None:
    for name in filter(call.given, _FOR_EACH_WEIGHT):
        call.require(len(getattr(call, name)) == len(call.weight), f"{name} must have as many tensors as weight")
        for factor, weight in zip(getattr(call, name), call.weight, strict=True):
            terms, columns = packing.matrix_shape(weight)[-2:]
            shapes = (
                [(*stack, columns)] + [(*stack, 1)] * (name == "scale") + [stack] * (name == "scale" and bool(stack))
            )
            if name != "bias" and factor.dim() == len(stack) + 2 and factor.shape[-2] and terms % factor.shape[-2] == 0:
                shapes.append((*stack, factor.shape[-2], columns))
            Call(call.operator, {name: factor}).expect(name, (factor.dtype,), *shapes)
    if call.given("per_token_scale"):
        fits = [scale.numel() == x.shape[0] for scale, x in zip(call.per_token_scale, call.x, strict=False)]
        call.require(fits == [True] * len(call.x), "per_token_scale must hold one number for each row of x")


def _listed_groups(call: Call) -> Any:
    return call.group_list.shape[0] if isinstance(call.group_list, Tensor) else len(call.group_list)


def _plan_by_terms(call: Call, dtype: torch.dtype) -> list[Out]:
    call.forbids(*_FOR_EACH_WEIGHT, when="with group_type=2")
    call.needs("group_list", when="with group_type=2")
    call.require(len(call.x) == 1, "x must be one tensor with group_type=2")
    for name in ("x", "weight"):
        call.expect(name, FLOATS, ranks=(2,))
    (rows, terms), total = call.x[0].shape, sum(weight.shape[0] for weight in call.weight)
    call.require(terms == total, f"x has k={terms}, but weight has k={total}")
    call.require(len(call.weight) == (1 if call.joined else _listed_groups(call)), "weight does not suit split_item")
    if call.joined:
        return [Out((_listed_groups(call), rows, call.weight[0].shape[1]), dtype)]
    return [Out((rows, weight.shape[1]), dtype) for weight in call.weight]


def _plan(call: Call) -> list[Out]:
    call.require(call.x and call.weight, "neither x nor weight could be empty")
    call.require(
        call.split_item in (None, *range(4)), f"Invalid value of split_item [{call.split_item}]: it is 0/1/2/3"
    )
    call.one_of("group_list_type", (_RUNNING_TOTALS, _COUNTS, _PAIRS))
    call.joined, call.stacked = call.split_item in (2, 3), call.weight[0].dim() == 3
    dtype = _check_dtypes(call)
    call.expect_short_rows("x", "weight")
    call.documented("the number of weights", len(call.weight), range(1, 129))
    if call.given("group_list"):
        call.documented("the length of group_list", _listed_groups(call), range(1, 1025))
    if call.group_type == _BY_TERMS:
        return _plan_by_terms(call, dtype)
    call.require(not call.stacked or len(call.weight) == 1, "a 3-D weight must be the only one")
    _check_factors(call, call.weight[0].shape[:1] if call.stacked else ())
    shapes = [packing.matrix_shape(weight)[-2:] for weight in call.weight]
    shapes *= int(call.weight[0].shape[0]) if call.stacked else 1
    call.require(shapes, "weight must hold at least one group")
    call.cut = len(call.x) == 1 and call.given("group_list")
    if not call.cut:
        problem = f"without a group_list, the num of x tensors must equal the num of weight tensors, {len(shapes)}"
        call.require(len(call.x) == len(shapes), problem)
    if call.given("group_list") and call.group_list_type != _PAIRS and _listed_groups(call) != len(shapes):
        call.fail(f"group_list has {_listed_groups(call)} entries, but weight has {len(shapes)} groups")
    if call.joined or call.given("group_list"):
        call.expect("x", (call.x[0].dtype,), ranks=(2,))
    inputs = [packing.matrix_shape(x, -1) for x in call.x] * (len(shapes) if call.cut else 1)
    for (*_, terms), (inner, _) in zip(inputs, shapes, strict=True):
        if terms != inner:
            call.fail(f"x has k={terms}, but weight has k={inner}")
    if call.joined:
        call.require(
            all(shape[1] == shapes[0][1] for shape in shapes), "each weight must have the same n for one result"
        )
        return [Out((sum(x.shape[0] for x in call.x), shapes[0][1]), dtype)]
    if not call.cut:
        return [Out((*x[:-1], columns), dtype) for x, (_, columns) in zip(inputs, shapes, strict=True)]
    call.require(not call.group_list_type, "group_list_type must be 0 with split_item 0 or 1")
    known = isinstance(call.group_list, list)
    rows = [part.stop - part.start for _, part in _groups(call, inputs[0][0])] if known else [None] * len(shapes)
    return [Out((count, columns), dtype) for count, (_, columns) in zip(rows, shapes, strict=True)]


def _groups(call: Call, length: int) -> list[tuple[int, slice]]:
    """Each group's number, and its part of the cut axis."""
    listed = call.group_list if isinstance(call.group_list, list) else call.group_list.tolist()
    numbers, ends = list(range(len(listed))), listed
    if call.group_list_type == _PAIRS:
        numbers, ends = [number for number, _ in listed], [count for _, count in listed]
        call.expect_within("group_list", call.group_list[:, 0], 0, len(call.weight[0] if call.stacked else call.weight))
    bounds = [0, *(accumulate(ends) if call.group_list_type else ends)]
    if bounds != sorted(bounds) or bounds[-1] > length:
        kind = "counts" if call.group_list_type else "running totals"
        call.fail(
            f"with group_list_type={call.group_list_type or 0}, group_list must hold {kind} that cover "
            f"at most {length} rows, but got {listed}. Each group's size should be larger than or equal to 0"
        )
    return list(zip(numbers, (slice(*pair) for pair in pairwise(bounds)), strict=True))


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight if x.dtype == weight.dtype else x.float() @ weight.float()


def _product(call: Call, group: int, x: Tensor, by_row: Tensor | None) -> Tensor:
    def own(name: str) -> Any:
        tensors = getattr(call, name)
        return (tensors[0] if call.stacked else tensors)[group] if tensors else None

    def dequantised(scale: Tensor, offset: Tensor | None) -> Tensor:
        size = len(weight) // len(scale) if scale.dim() == 2 else 0
        return packing.dequantise(weight, scale, offset, size, x.dtype if x.is_floating_point() else torch.float32)

    weight, bias, scale, dtype = packing.matrix_of(own("weight")), own("bias"), own("scale"), call.results[0].dtype
    if weight.is_floating_point():
        return _matmul(x, weight) if bias is None else (x.float() @ weight.float()).add_(bias)
    if x.is_floating_point():
        result = x.float() @ dequantised(own("antiquant_scale"), own("antiquant_offset"))
        return result if bias is None else result.add_(bias)
    a8w4 = x.dtype != call.weight[0].dtype
    if a8w4 or (scale is not None and scale.dim() == 2):
        call.require(dtype in HALVES, "output_dtype must be float16 or bfloat16 for these operands")
        left = x.float() - A8W4_SHIFT if a8w4 else packing.matrix_of(x, -1).float()
        result = left @ dequantised(packing.unpack_scale(scale)[0], None)
        if bias is not None:
            result += bias if a8w4 else call.refuse("bias with a scale for each group")
        if by_row is not None:
            result *= by_row.reshape(-1, 1)
    else:
        result = scaled_product(packing.matrix_of(x, -1), weight, scale, by_row, bias, dtype)
    return rounded(_ACTIVATIONS[call.act_type](result) if call.act_type else result, dtype)


def _by_terms(call: Call) -> list[Tensor]:
    (x,), results = call.x, call.allocate()
    for group, part in _groups(call, x.shape[1]):
        if call.joined:
            results[0][group] = _matmul(x[:, part], call.weight[0][part])
        else:
            call.require(len(call.weight[group]) == part.stop - part.start, "group_list must match each weight's k")
            results[group].copy_(_matmul(x[:, part], call.weight[group]))
    return results


def grouped_matmul(call: Call) -> list[Tensor]:
    if call.group_type == _BY_TERMS:
        return _by_terms(call)
    by_row = call.per_token_scale or [None] * len(call.x)
    if not call.cut:
        if call.given("group_list"):
            counts = [part.stop - part.start for _, part in _groups(call, sum(map(len, call.x)))]
            call.require(counts == [len(x) for x in call.x], "group_list must match the rows of each x")
        results = [_product(call, group, *pair) for group, pair in enumerate(zip(call.x, by_row, strict=True))]
        return [torch.cat(results)] if call.joined else results
    (x,), (scales,) = call.x, by_row
    groups = _groups(call, len(x))

    def product(group: int, rows: slice) -> Tensor:
        return _product(call, group, x[rows], None if scales is None else scales[rows])

    if not call.joined:
        return [product(*pair) for pair in groups]
    (out,) = call.allocate()
    for group, rows in groups:
        if rows.stop > rows.start:
            out[rows] = product(group, rows)
    out[groups[-1][1].stop if groups else 0 :].zero_()
    return [out]


def _plan_with_tensor(call: Call) -> list[Out]:
    call.require(call.group_type is not None, "Requires manual passing group_type, current is None.")
    if call.group_type not in (_UNGROUPED, _BY_ROWS, _BY_TERMS):
        call.fail(f"The group type must be -1, 0 or 2, but now is [{call.group_type}]")
    if call.group_type == _UNGROUPED:
        call.forbids("group_list", when="with group_type=-1")
    if call.group_list is not None:
        call.expect_index("group_list", torch.int64, ranks=(2 if call.group_list_type == _PAIRS else 1,))
        if call.group_list_type == _PAIRS:
            call.expect_index("group_list", torch.int64, (call.group_list.shape[0], 2))
            call.require(call.group_type == _BY_ROWS, "group_list_type=2 needs group_type=0")
    names = "x", "weight", "scale", "per_token_scale"
    expect_no_reinterpretation(call, **{f"{name}_dtype": getattr(call, name)[0] for name in names if call.given(name)})
    return _plan(call)


def _plan_with_list(call: Call) -> list[Out]:
    call.one_of("group_type", (_UNGROUPED, _BY_ROWS))
    call.require(not call.group_list_type, "group_list_type must be 0 when group_list is a list")
    return _plan(call)


operator(
    "npu_grouped_matmul",
    _plan_with_tensor,
    limits="Float, int8 and int4; `group_list` is int64; rows past its end are zero. Refused: `offset`, `activation_*`",
)(grouped_matmul)
operator("npu_grouped_matmul.List", _plan_with_list)(grouped_matmul)
