"""A norm or an activation, and the quantisation after it, with no rounding between them."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from drynpu.ops.activations import clipped_gate
from drynpu.ops.call import FLOATS, HALVES, UP_TO_8D, Call, Out, like
from drynpu.ops.dtypes import dtype_argument
from drynpu.ops.norms import rms_normalised
from drynpu.ops.packing import saturate
from drynpu.ops.quantize import dynamic_target, quantise_rows, quantised
from drynpu.ops.registry import operator

_STATIC, _DYNAMIC = 0, 1
_PLAIN, _CLIPPED_PAIRS, _CLIPPED_HALVES = 0, 1, 2


def _check_norm(call: Call, ranks: range) -> None:
    x = call.x1
    call.expect("x1", HALVES, ranks=ranks)
    call.expect_like("x2", x)
    call.expect("gamma", (x.dtype,), ranks=range(1, x.dim() + 1))
    call.expect("gamma", (x.dtype,), x.shape[-call.gamma.dim() :])
    call.expect_like("beta", call.gamma)


def _add_and_normalise(call: Call) -> tuple[Tensor, Tensor]:
    total = call.x1.float() + call.x2
    y = rms_normalised(total, call.gamma, call.epsilon)
    return total, y if call.beta is None else y.add_(call.beta)


def _plan_static(call: Call) -> list[Out]:
    call.require(call.axis == -1, "axis only support -1.")
    _check_norm(call, UP_TO_8D)
    dtype_argument(call, "dst_type", (torch.int8,))
    for branch in "12":
        call.expect(f"scales{branch}", (torch.float32, torch.bfloat16), call.gamma.shape)
        call.expect(f"zero_points{branch}", (torch.int32, torch.bfloat16), call.gamma.shape)
    if call.given("zero_points2"):
        call.needs("scales2", when="with zero_points2")
    return [like(call.x1, torch.int8), like(call.x1, torch.int8), like(call.x1)]


@operator("npu_add_rms_norm_quant", _plan_static, limits="To int8. Without `scales2` the second result is zero")
def add_rms_norm_quant(call: Call) -> list[Tensor]:
    total, y = _add_and_normalise(call)

    def branch(scales: Tensor | None, zero_points: Tensor | None) -> Tensor:
        if scales is None:
            return torch.zeros_like(y, dtype=torch.int8)
        values = y / scales if call.div_mode else y * scales
        return saturate(values if zero_points is None else values.add_(zero_points), torch.int8)

    return [branch(call.scales1, call.zero_points1), branch(call.scales2, call.zero_points2), total]


def _plan_dynamic(call: Call) -> list[Out]:
    x = call.x1
    call.wanted = call.output_mask or (True, call.given("smooth_scale1") and call.given("smooth_scale2"))
    call.require(any(call.wanted), "When the output_mask is not empty, at least one of y1 and y2 must be output.")
    call.require(2 <= x.dim() <= 8, "The x1 should be in 2~8D")
    call.require(x.shape == call.x2.shape, "The shape of x1 and x2 must be the same")
    _check_norm(call, range(2, 9))
    call.expect("gamma", (x.dtype,), ranks=(1,))
    for name, wanted in zip(("smooth_scale1", "smooth_scale2"), call.wanted, strict=True):
        call.expect_like(name, call.gamma)
        if not wanted:
            call.forbids(name, when="unless output_mask asks for its result")
    call.target = dynamic_target(call, "y_dtype")
    y, scale = quantised(call, "x1", call.target), Out(x.shape[:-1], torch.float32)
    first, second = ([out if wanted else out._replace(shape=()) for out in (y, scale)] for wanted in call.wanted)
    return [first[0], second[0], like(x), first[1], second[1]]


@operator(
    "npu_add_rms_norm_dynamic_quant",
    _plan_dynamic,
    limits="To int8 or packed int4, by token. A result that is not asked for is one zero",
)
def add_rms_norm_dynamic_quant(call: Call) -> list[Tensor]:
    total, y = _add_and_normalise(call)

    def branch(smooth: Tensor | None, wanted: bool) -> tuple[Tensor, Tensor]:
        if not wanted:
            return y.new_zeros(()), y.new_zeros(())
        return quantise_rows(y if smooth is None else y * smooth, call.target)

    first, second = map(branch, (call.smooth_scale1, call.smooth_scale2), call.wanted)
    return [first[0], second[0], total, first[1], second[1]]


def _check_swiglu_options(call: Call) -> None:
    call.require(call.x.dim() > 1, "x dim should larger than 1")
    call.require(call.quant_mode in (_STATIC, _DYNAMIC), f"quant_mode only support 0 or 1, but got {call.quant_mode}")
    call.require(call.swiglu_mode in range(3), f"swiglu_mode only support 0, 1 or 2, but got {call.swiglu_mode}")
    call.require(0 < call.clamp_limit < math.inf, "clamp_limit should be positive finite")
    for name in ("glu_alpha", "glu_bias"):
        call.require(math.isfinite(getattr(call, name)), f"{name} should be finite")
    call.require(call.x.shape[-1] % 2 == 0, "x last dim should be even")
    dtype_argument(call, "dst_type", (torch.int8,))
    for name, defaults in (("round_mode", (None, 0)), ("activate_dim", (None, -1, call.x.dim() - 1))):
        if getattr(call, name) not in defaults:
            call.refuse(f"{name}={getattr(call, name)}, which this chip ignores,")


def _plan_swiglu(call: Call) -> list[Out]:
    _check_swiglu_options(call)
    call.expect("x", (torch.int32, *HALVES))
    call.expect_index("group_index", torch.int64, ranks=(1,))
    *tokens, width = call.x.shape
    groups = 1 if call.group_index is None else call.group_index.shape[0]

    def by_group(columns: int) -> list[tuple[int, ...]]:
        return [(1, columns), (columns,)] if groups == 1 else [(groups, columns)]

    if call.x.dtype != torch.int32:
        call.forbids("activation_scale", "bias", when="unless x is int32")
    if call.group_index is not None:
        call.forbids("bias", when="with group_index")
        call.documented("half the last dimension of x", width // 2, range(64, 10497, 64))
    call.expect("weight_scale", (torch.float32,), *by_group(width))
    call.expect("activation_scale", (torch.float32,), (*tokens, 1), tokens)
    call.expect("bias", (torch.int32,), *by_group(width))
    shapes = [*by_group(width // 2), (groups,), (groups, 1)]
    call.expect("quant_scale", FLOATS if call.quant_mode == _DYNAMIC else (torch.float32,), *shapes)
    call.expect("quant_offset", FLOATS, *shapes)
    if call.quant_mode == _DYNAMIC and call.given("quant_offset"):
        call.refuse("quant_offset with quant_mode=1, which the card ignores,")
    return [Out((*tokens, width // 2), torch.int8), Out(tokens, torch.float32)]


def _activated(call: Call, x: Tensor) -> Tensor:
    if call.swiglu_mode == _CLIPPED_PAIRS:
        gate, value = x[:, ::2], x[:, 1::2]
    else:
        gate, value = x.tensor_split(2, 1)[:: 1 if call.activate_left else -1]
    if call.swiglu_mode == _PLAIN:
        return F.silu(gate).mul_(value)
    return clipped_gate(gate, value, call.glu_alpha, call.clamp_limit, call.glu_bias)


@operator(
    "npu_dequant_swiglu_quant",
    _plan_swiglu,
    limits="The gate is the right half unless `activate_left`. A static `quant_scale` divides, and a dynamic one "
    "multiplies. Only an int32 `x` is dequantised. Rows past the sum of `group_index` are zero",
)
def dequant_swiglu_quant(call: Call) -> list[Tensor]:
    results, x = call.allocate(zeroed=True), call.x.flatten(0, -2)
    counts = [len(x)] if call.group_index is None else call.group_index.tolist()
    if min(counts, default=0) < 0 or sum(counts) > len(x):
        call.fail(f"group_index must hold counts that sum to at most the {len(x)} rows of x, but got {counts}")
    out, scales, start = results[0].flatten(0, -2), results[1].view(-1), 0
    for group, count in enumerate(counts):
        rows, start = slice(start, start + count), start + count
        weight_scale, bias, quant_scale, quant_offset = (
            default if (factor := getattr(call, name)) is None else factor.reshape(len(counts), -1)[group]
            for name, default in (("weight_scale", 1), ("bias", 0), ("quant_scale", 1), ("quant_offset", 0))
        )
        values = (x[rows] + bias).float().mul_(weight_scale) if x.dtype == torch.int32 else x[rows].float()
        if call.activation_scale is not None:
            values *= call.activation_scale.reshape(-1, 1)[rows]
        values = _activated(call, values)
        if call.quant_mode == _STATIC:
            out[rows] = saturate(values.div_(quant_scale).add_(quant_offset), torch.int8)
        else:
            out[rows], scales[rows] = quantise_rows(values.mul_(quant_scale), torch.int8)
    return results
