"""One AdamW step, in place."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, Call
from drynpu.ops.registry import operator


@operator(
    "npu_apply_adam_w", None, limits="Needs `out=(var, m, v)`, as on the card. The powers are those of the step before"
)
def without_state(call: Call) -> NoReturn:
    call.fail("npu_apply_adam_w is not implemented for Tensor results: pass out=(var, m, v)")


@operator("npu_apply_adam_w.out", None)
def apply_adam_w(call: Call) -> tuple[Tensor, ...]:
    call.require(len(call.out) == 3, f"out must be (var, m, v), but has {len(call.out)} tensors")
    call.expect("grad", FLOATS)
    call.expect_like("out", call.grad)
    if call.amsgrad:
        call.needs("max_grad_norm", when="(if amsgrad is true, max_gard_norm input must be entered)")
        call.expect_like("max_grad_norm", call.grad)
    with torch.no_grad():
        var, m, v = (tensor.float() for tensor in call.out)
        grad = -call.grad.float() if call.maximize else call.grad.float()
        m = m * call.beta1 + grad * (1 - call.beta1)
        v = largest = v * call.beta2 + grad * grad * (1 - call.beta2)
        if call.amsgrad:
            largest = torch.maximum(call.max_grad_norm.float(), v)
            call.max_grad_norm.copy_(largest)
        denominator = (largest / (1 - call.beta2_power * call.beta2)).sqrt() + call.epsilon
        step = m / (1 - call.beta1_power * call.beta1) / denominator
        var = var * (1 - call.lr * call.weight_decay) - call.lr * step
        for target, value in zip(call.out, (var, m, v), strict=True):
            target.copy_(value)
    return tuple(call.out)
