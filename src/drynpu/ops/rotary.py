"""Rotary position embedding: x * cos + rotate(x) * sin, where rotate turns each pair (a, b) into (-b, a)."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from drynpu.ops.blocks import blocks, in_float32
from drynpu.ops.call import FLOATS, HALVES, NO_TILING, Call, Out, like
from drynpu.ops.kernels import meet_no_backward
from drynpu.ops.registry import Backward, operator


def _pairs(x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    return (x[..., :half], x[..., half:]) if mode == "half" else (x[..., ::2], x[..., 1::2])


def joined(first: Tensor, second: Tensor, mode: str) -> Tensor:
    return torch.cat([first, second], -1) if mode == "half" else torch.stack([first, second], -1).flatten(-2)


def _sin_of_the_transpose(sin: Tensor, mode: str) -> Tensor:
    """The gradient of x is an embedding of the result's gradient, with this in place of sin."""
    first, second = _pairs(sin, mode)
    return -joined(second, first, mode)


def embed(x: Tensor, cos: Tensor, sin: Tensor, mode: str, out: Tensor) -> Tensor:
    cos = cos.float().expand(x.shape)
    sin_first, sin_second = _pairs(sin.float().expand(x.shape), mode)
    for block, result in in_float32(out):
        rows = x[block].float()
        torch.mul(rows, cos[block], out=result)
        (first, second), (result_first, result_second) = _pairs(rows, mode), _pairs(result, mode)
        result_first.addcmul_(second, sin_first[block], value=-1)
        result_second.addcmul_(first, sin_second[block])
    return out


def _check(call: Call) -> None:
    if call.rotary_mode not in ("half", "interleave"):
        call.fail(f"The rotary_mode of {call.operator} should be half or interleave, but got {call.rotary_mode}")
    x = call.self
    call.expect("self", FLOATS, ranks=(3, 4))
    call.require(x.shape[-1] % 2 == 0, "the last dimension of self must be even")
    call.expect("r1", FLOATS, ranks=(x.dim(),))
    call.expect_broadcast("r1", x.shape)
    call.require(call.r1.shape[-1] == x.shape[-1], "r1 must have the last dimension of self")
    call.expect("r2", FLOATS, call.r1.shape)


def _plan_rotary_mul(call: Call) -> list[Out]:
    _check(call)
    call.documented("the last dimension of self", call.self.shape[-1], range(2, 896, 2))
    call.expect("rotate", FLOATS, [call.self.shape[-1]] * 2)
    return [like(call.self)]


def _gradients(call: Call, grad: Tensor) -> dict[str, Tensor | None]:
    if call.rotate is not None:
        call.refuse("the backward with rotate, which the card computes as if rotate were not given,")
    if not (call.r1.requires_grad or call.r2.requires_grad):
        sin = _sin_of_the_transpose(call.r2, call.rotary_mode)
        return {"self": torch.ops.npu.npu_rotary_mul(grad, call.r1, sin, call.rotary_mode)}
    found = torch.ops.npu.npu_rotary_mul_backward(grad, call.self, call.r1, call.r2, call.rotary_mode)
    return dict(zip(("self", "r1", "r2"), found, strict=True))


@operator(
    "npu_rotary_mul",
    _plan_rotary_mul,
    backward=Backward(_gradients, saves=("self", "r1", "r2", "rotate")),
    limits="3-D or 4-D; `r1` and `r2` have that rank and broadcast. Refused: the backward with `rotate`",
)
def rotary_mul(call: Call) -> Tensor:
    if call.rotate is None:
        return embed(call.self, call.r1, call.r2, call.rotary_mode, call.allocate()[0])
    x: Tensor = call.self.float()
    return torch.addcmul(x * call.r1, x @ call.rotate.float(), call.r2)


def _plan_backward(call: Call) -> list[Out]:
    _check(call)
    call.expect("grad", FLOATS, call.self.shape)
    return [like(tensor, call.self.dtype) for tensor in (call.self, call.r1, call.r2)]


@operator("npu_rotary_mul_backward", _plan_backward)
def rotary_mul_backward(call: Call) -> list[Tensor]:
    mode = call.rotary_mode
    dx = embed(call.grad, call.r1, _sin_of_the_transpose(call.r2, mode), mode, call.allocate()[0])
    dcos, dsin = (torch.zeros(call.r1.shape, dtype=torch.float32, device=call.device) for _ in range(2))
    for block in blocks(dx.shape):
        grad, x = call.grad[block].float(), call.self[block].float()
        if block is not ...:
            block = tuple(part if size > 1 else slice(None) for part, size in zip(block, dcos.shape, strict=False))
        first, second = _pairs(x, mode)
        for total, term in ((dcos[block], x), (dsin[block], joined(-second, first, mode))):
            total += (grad * term).sum_to_size(total.shape)
    return [dx, dcos, dsin]


def embed_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The pairs are neighbours in `x`, and halves in the result."""
    x = joined(*_pairs(x, "interleave"), "half")
    return embed(x, cos, sin, "half", torch.empty_like(x))


def _plan_interleaved(call: Call) -> list[Out]:
    call.expect("x", HALVES, ranks=(4,))
    batch, _, length, width = call.x.shape
    call.require(width % 2 == 0, "the last dimension of x must be even")
    call.expect("cos", (call.x.dtype,), (batch, 1, length, width), (batch, 1, 1, width))
    call.expect_like("sin", call.cos)
    call.documented("the last dimension of x", width, (64,))
    return [like(call.x)]


@operator(
    "npu_interleave_rope", _plan_interleaved, limits="BNSD. Takes pairs of neighbours, and returns them as halves"
)
def interleave_rope(call: Call) -> Tensor:
    return embed_interleaved(call.x, call.cos, call.sin)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> None:
        meet_no_backward("npu_apply_rotary_pos_emb")


@operator(
    "npu_apply_rotary_pos_emb",
    None,  # The schema hides that it writes to its arguments, so tracing has to see the copies.
    limits="Overwrites `query` and `key`. Heads of 64 or 128, BSND or TND, and `half`",
)
def apply_rotary_pos_emb(call: Call) -> tuple[Tensor, ...]:
    call.one_of("layout", ("BSND", "BSH", "TND"))  # the adapter reads BSH as BSND
    if call.rotary_mode not in ("half", "quarter", "interleave"):
        call.fail(f"The layout should be half/quarter/interleave, but got rotary_mode {call.rotary_mode}")
    call.one_of("rotary_mode", ("half",))
    query = call.query
    call.expect("query", FLOATS, ranks=(3 if call.layout == "TND" else 4,))
    call.expect("key", (query.dtype,), ranks=(query.dim(),))
    *tokens, _, width = query.shape
    call.expect("key", (query.dtype,), (*tokens, call.key.shape[-2], width))
    call.expect("cos", (query.dtype,), (*tokens, 1, width))
    call.expect_like("sin", call.cos)
    call.require_on_card(width in (64, 128), f"the last dim of query must be 128 or 64, but is {width}", NO_TILING)
    for x in (query.detach(), call.key.detach()):
        x.copy_(torch.ops.npu.npu_rotary_mul(x, call.cos.detach(), call.sin.detach()))
    cut: Callable[[Tensor], Tensor] = _WithoutBackward.apply
    return tuple(cut(x) if x.requires_grad else x for x in (query, call.key))
