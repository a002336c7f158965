"""Activations, gated and plain, and the masked softmax."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from drynpu.ops.blocks import blocks, in_float32
from drynpu.ops.call import FLOATS, UP_TO_8D, Call, Out, like
from drynpu.ops.registry import Backward, operator

FAST_GELU_SLOPE = 1.702
MASKED_LOGIT = -10000.0
_GELU_FORMS = ("none", "tanh")


def _halved(call: Call, name: str = "self") -> Out:
    x = getattr(call, name)
    call.expect(name, FLOATS, ranks=UP_TO_8D)
    axis, shape = call.dimension("dim", x), list(x.shape)
    if shape[axis] % 2:
        call.fail(f"{name} must have an even size along dim {call.dim}, but got {shape[axis]}")
    shape[axis] //= 2
    return Out(shape, x.dtype)


def _plan_gated_backward(call: Call) -> list[Out]:
    call.expect("grad_output", (call.self.dtype,), _halved(call).shape)
    return [like(call.self)]


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


@operator(
    "npu_swiglu",
    lambda call: [_halved(call)],
    backward=Backward(lambda call, dy: {"self": torch.ops.npu.npu_swiglu_backward(dy, call.self, call.dim)}, ["self"]),
    limits="An even size along `dim`; the first half is the gate",
)
def swiglu(call: Call) -> Tensor:
    (y,), (gate, value) = call.allocate(), _halves(call.self, call.dim)
    for block, result in in_float32(y):
        own = gate[block] if y.dtype == torch.float32 else result.copy_(gate[block])
        torch.ops.aten.silu.out(own, out=result).mul_(value[block])
    return y


@operator("npu_swiglu_backward", _plan_gated_backward)
def swiglu_backward(call: Call) -> Tensor:
    (dx,), (gates, values) = call.allocate(), _halves(call.self, call.dim)
    dgate, dvalue = _halves(dx, call.dim)
    one = dx.new_ones((), dtype=torch.float32)
    for block in blocks(gates.shape):
        dy, gate = call.grad_output[block].float(), gates[block].float()
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        torch.mul(dy, silu, out=dvalue[block])
        torch.mul(silu.lerp_(one, sigmoid).mul_(dy), values[block], out=dgate[block])  # s + silu * (1 - s)
    return dx


def clipped_gate(gate: Tensor, value: Tensor, alpha: float, limit: float, bias: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (value.clamp(-limit, limit) + bias)


def _plan_clipped_swiglu(call: Call) -> list[Out]:
    call.expect_index("group_index", torch.int64, ranks=(1,))
    return [_halved(call, "x")]


@operator("npu_clipped_swiglu", _plan_clipped_swiglu, limits="Rows past the sum of `group_index` are zero")
def clipped_swiglu(call: Call) -> Tensor:
    shape = call.x.shape
    x = call.x.float().reshape(math.prod(shape[: call.dim]), math.prod(shape[call.dim :]))
    gate, value = (x[:, ::2], x[:, 1::2]) if call.interleaved else _halves(x, 1)
    y = clipped_gate(gate, value, call.alpha, call.limit, call.bias)
    if call.group_index is not None:
        y[int(call.group_index.sum()) :] = 0
    return y.reshape(call.results[0].shape)


def _plan_geglu(call: Call) -> list[Out]:
    call.one_of("approximate", (0, 1))
    return [_halved(call)] * 2


def _geglu_gradients(call: Call, dy: Tensor) -> dict[str, Tensor | None]:
    options = call.dim, call.approximate, call.activate_left
    return {"self": torch.ops.npu.npu_geglu_grad(dy, call.self, call.results[1], *options)}


def _value_and_gate(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    left, right = _halves(x, call.dim)
    return (right, left) if call.activate_left else (left, right)


@operator(
    "npu_geglu",
    _plan_geglu,
    backward=Backward(_geglu_gradients, saves=("self", 1)),
    limits="`approximate` is 0 (erf) or 1 (tanh)",
)
def geglu(call: Call) -> list[Tensor]:
    value, gate = _value_and_gate(call, call.self.float())
    gate = F.gelu(gate, approximate=_GELU_FORMS[call.approximate])
    return [value * gate, gate]


def _plan_geglu_grad(call: Call) -> list[Out]:
    call.expect("gelu", (call.self.dtype,), _plan_geglu(call)[0].shape)
    return _plan_gated_backward(call)


@operator("npu_geglu_grad", _plan_geglu_grad)
def geglu_grad(call: Call) -> Tensor:
    (dx,), dy = call.allocate(), call.grad_output.float()
    (value, gate), (dvalue, dgate) = _value_and_gate(call, call.self.float()), _value_and_gate(call, dx)
    dvalue.copy_(dy * call.gelu)
    dgate.copy_(torch.ops.aten.gelu_backward(dy * value, gate, approximate=_GELU_FORMS[call.approximate]))
    return dx


def _plan_pointwise(call: Call) -> list[Out]:
    call.expect("self", FLOATS, ranks=range(9))
    if call.given("approximate"):
        call.one_of("approximate", _GELU_FORMS)
    for name in filter(call.given, ("grad", "grad_output")):
        call.expect_like(name, call.self)
    return [like(call.self)]


def _gelu_gradients(call: Call, dy: Tensor) -> dict[str, Tensor | None]:
    return {"self": torch.ops.npu.npu_gelu_backward(dy, call.self, approximate=call.approximate)}


@operator(
    "npu_gelu",
    _plan_pointwise,
    backward=Backward(_gelu_gradients, ["self"]),
    limits="`approximate` is `none` or `tanh`",
)
def gelu(call: Call) -> Tensor:
    return F.gelu(call.self, approximate=call.approximate)


@operator("npu_gelu_backward", _plan_pointwise)
def gelu_backward(call: Call) -> object:
    return torch.ops.aten.gelu_backward(call.grad_output, call.self, approximate=call.approximate)


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(FAST_GELU_SLOPE * x)


_FAST_GELU = Backward(lambda call, dy: {"self": torch.ops.npu.npu_fast_gelu_backward(dy, call.self)}, ["self"])


@operator("fast_gelu", _plan_pointwise, backward=_FAST_GELU, limits="The older name")
@operator("npu_fast_gelu", _plan_pointwise, backward=_FAST_GELU, limits="`x * sigmoid(1.702 x)`")
def fast_gelu(call: Call) -> Tensor:
    return quick_gelu(call.self.float())


@operator("npu_fast_gelu_backward", _plan_pointwise)
def fast_gelu_backward(call: Call) -> object:
    return torch.ops.aten.silu_backward(call.grad.float(), FAST_GELU_SLOPE * call.self.float())


def _plan_softmax(call: Call, name: str = "x") -> list[Out]:
    x = getattr(call, name)
    call.expect(name, FLOATS, ranks=range(2, 9))
    call.expect("mask", (torch.bool,))
    call.expect_broadcast("mask", x.shape)
    for size in x.shape[-2:]:
        call.documented(f"one of the last two dimensions of {name}", size, range(32, 4097, 32))
    return [like(x)]


def _masked_out(call: Call) -> Tensor:
    if call.fixed_triu_mask:
        return torch.ones(call.results[0].shape[-2:], dtype=torch.bool, device=call.device).triu(1)
    return call.mask  # type: ignore[no-any-return]


def _softmax_gradients(call: Call, dy: Tensor) -> dict[str, Tensor | None]:
    options = call.mask, call.scale, call.fixed_triu_mask
    return {"x": torch.ops.npu.npu_scaled_masked_softmax_backward(dy, call.results[0], *options)}


@operator(
    "npu_scaled_masked_softmax",
    _plan_softmax,
    backward=Backward(_softmax_gradients, saves=("mask", 0)),
    limits="`mask` is bool and broadcasts; True sets a logit to -10000",
)
def scaled_masked_softmax(call: Call) -> Tensor:
    return torch.softmax((call.x.float() * call.scale).masked_fill_(_masked_out(call), MASKED_LOGIT), -1)


def _plan_softmax_backward(call: Call) -> list[Out]:
    call.expect_like("y_grad", call.y)
    return _plan_softmax(call, "y")


@operator("npu_scaled_masked_softmax_backward", _plan_softmax_backward)
def scaled_masked_softmax_backward(call: Call) -> Tensor:
    dlogits = torch._softmax_backward_data(call.y_grad.float(), call.y.float(), -1, torch.float32)
    return dlogits.mul_(call.scale).masked_fill_(_masked_out(call), 0)
