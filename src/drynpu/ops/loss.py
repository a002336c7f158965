"""Cross entropy, fused with its log-softmax."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, Call, Out, like
from drynpu.ops.registry import Backward, operator


def _loss(call: Call, name: str) -> Out:
    call.expect(name, FLOATS, ranks=(2,))
    rows, classes = getattr(call, name).shape
    call.expect_index("target", torch.int64, [rows])
    call.expect("weight", (torch.float32,), [classes])
    call.documented("the number of rows", rows, range(1, 200001))
    call.one_of("reduction", ("mean", "sum", "none"))
    call.require(0 <= call.label_smoothing < 1, f"label_smoothing must be in [0, 1), but got {call.label_smoothing}")
    for option in ("lse_square_scale_for_zloss", "return_zloss"):
        if getattr(call, option, False):
            call.refuse(f"{option}, which the card does not support either,")
    return Out([rows if call.reduction == "none" else 1], getattr(call, name).dtype)


def _coefficients(call: Call, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row's loss is `-(own * log_prob[target] + spread @ log_prob)`. Gives target, own and spread."""
    counted = call.target != call.ignore_index
    target = call.target.long() * counted
    call.expect_within("target", target, 0, classes)
    weight = (
        torch.ones(classes, dtype=torch.float32, device=call.device) if call.weight is None else call.weight.float()
    )
    share = counted.float()
    if call.reduction == "mean":
        share = (share / (weight[target] * share).sum()).masked_fill_(~counted, 0)
    own = weight[target] * share * (1 - call.label_smoothing)
    spread = share[:, None] * (weight * call.label_smoothing / classes if call.label_smoothing else 0)
    return target[:, None], own[:, None], spread


def _plan(call: Call) -> list[Out]:
    unused = Out([0], call.input.dtype)
    return [_loss(call, "input"), like(call.input), unused, unused]


def _gradients(call: Call, grad: Tensor) -> dict[str, Tensor | None]:
    if torch.is_grad_enabled():  # log_prob is cut off from the input, so a second derivative would silently be zero
        grad = grad.where(torch.ones_like(grad, dtype=torch.bool), call.results[0])
    tensors = grad, call.results[1], call.target, call.weight, None, None
    options = call.reduction, call.ignore_index, call.label_smoothing
    return {"input": torch.ops.npu.npu_cross_entropy_loss_backward(*tensors, *options)}


@operator(
    "npu_cross_entropy_loss",
    _plan,
    backward=Backward(_gradients, saves=("target", "weight", 0, 1)),
    limits="2-D input; a reduced loss has shape `[1]`. Refused: z-loss",
)
def cross_entropy_loss(call: Call) -> list[Tensor]:
    log_prob = torch.log_softmax(call.input.float(), -1)
    target, own, spread = _coefficients(call, log_prob.shape[1])
    loss = -(log_prob.gather(1, target) * own).masked_fill_(own == 0, 0)[:, 0]
    if call.label_smoothing:
        loss -= (log_prob * spread).sum(1)
    if call.reduction != "none":
        loss = loss.sum(0, keepdim=True)
    if call.reduction == "mean":  # of no rows, as in torch
        loss.masked_fill_((call.target == call.ignore_index).all(), torch.nan)
    return [loss, log_prob, loss.new_empty(0), loss.new_empty(0)]


def _plan_backward(call: Call) -> list[Out]:
    shape = _loss(call, "log_prob").shape
    call.expect("grad_loss", FLOATS, *([shape] if call.reduction == "none" else [shape, []]))
    return [like(call.log_prob, call.grad_loss.dtype)]


@operator("npu_cross_entropy_loss_backward", _plan_backward)
def cross_entropy_loss_backward(call: Call) -> Tensor:
    target, own, spread = _coefficients(call, call.log_prob.shape[1])
    grad: Tensor = call.log_prob.float().exp().mul_(own + spread.sum(1, keepdim=True)).sub_(spread)
    return grad.scatter_(1, target, grad.gather(1, target) - own).mul_(call.grad_loss.reshape(-1, 1))
