"""Matrix products with an `out_dtype`, which the card has and the CPU has not."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import Call
from drynpu.ops.registry import operator


def _widened(call: Call, *names: str) -> list[Tensor]:
    dtype = getattr(call, names[-1]).dtype
    if call.out_dtype not in (dtype, torch.float32):
        raise RuntimeError(f"out_dtype must be float32 or the inputs' {dtype}, but is {call.out_dtype}")
    if getattr(call, names[-2]).dtype != dtype:
        raise RuntimeError(f"expected {names[-2]} and {names[-1]} to have the same dtype")
    return [getattr(call, name).to(call.out_dtype) for name in names]


@operator("mm.dtype", None)
def mm(call: Call) -> Tensor:
    return torch.mm(*_widened(call, "self", "mat2"))


@operator("bmm.dtype", None)
def bmm(call: Call) -> Tensor:
    return torch.bmm(*_widened(call, "self", "mat2"))


@operator("addmm.dtype", None)
def addmm(call: Call) -> Tensor:
    bias, left, right = _widened(call, "self", "mat1", "mat2")
    return torch.addmm(bias, left, right, beta=call.beta, alpha=call.alpha)


@operator("baddbmm.dtype", None)
def baddbmm(call: Call) -> Tensor:
    bias, left, right = _widened(call, "self", "batch1", "batch2")
    return torch.baddbmm(bias, left, right, beta=call.beta, alpha=call.alpha)


@operator("mm.dtype_out", None)
@operator("bmm.dtype_out", None)
@operator("addmm.dtype_out", None)
@operator("baddbmm.dtype_out", None)
def into_out(call: Call) -> Tensor:
    result = {"mm": mm, "bmm": bmm, "addmm": addmm, "baddbmm": baddbmm}[call.operator](call)
    if call.out.dtype != call.out_dtype:
        raise RuntimeError(f"expected dtype {call.out_dtype} but got dtype {call.out.dtype}")
    return call.out.resize_(result.shape).copy_(result)  # type: ignore[no-any-return]
