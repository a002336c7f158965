"""Mixture-of-experts gates: each token's experts, and their weights. A tie goes to the lower expert."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, INDICES, Call, Out, like
from drynpu.ops.registry import Backward, operator

_SOFTMAX, _SIGMOID = 0, 1
_BY_BEST, _BY_BEST_TWO = 0, 1


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(stable=True, dim=-1, descending=True)[..., :count].contiguous()


def _plan_softmax(call: Call) -> list[Out]:
    x = call.x
    call.require(x.dim() in (2, 3), "The x should be 2D or 3D")
    call.require(x.dtype in FLOATS, f"float16, float32 or bfloat16 tensor expected, but x is {x.dtype}")
    call.require(0 < call.k <= x.shape[-1], f"The k should be in [0, {x.shape[-1]}], and k must be above 0")
    call.documented("k", call.k, range(1, 1025))
    if (finished := call.finished) is not None:
        call.require(finished.dtype == torch.bool, f"bool tensor expected, but finished is {finished.dtype}")
        call.expect("finished", (torch.bool,), x.shape[:-1])
    return [Out((*x.shape[:-1], call.k), dtype) for dtype in (x.dtype, torch.int32, torch.int32)]


@operator(
    "npu_moe_gating_top_k_softmax",
    _plan_softmax,
    limits="A tie goes to the lower expert; a finished row's expert is the number of experts",
)
def gating_top_k_softmax(call: Call) -> list[Tensor]:
    scores = call.x.float().softmax(-1)
    experts = _best(scores, call.k)
    weights = scores.gather(-1, experts)
    if call.finished is not None:
        experts.masked_fill_(call.finished[..., None], call.x.shape[-1])
    places = torch.arange(experts.numel(), dtype=torch.int32, device=call.device)
    return [weights, experts, places.view(call.k, experts.numel() // call.k).t().reshape(experts.shape)]


def _check_norm(call: Call) -> None:
    for name, choices in (("renorm", (0,)), ("norm_type", (_SOFTMAX, _SIGMOID))):
        if getattr(call, name) not in choices:
            call.refuse(f"{name}={getattr(call, name)}, which the vendor does not document,")


def _plan(call: Call) -> list[Out]:
    x = call.x
    call.require(x.dim() == 2, "The x should be 2D")
    call.expect("x", FLOATS)
    tokens, experts = x.shape
    if call.bias is not None:
        call.require_on_card(call.bias.dtype == x.dtype, "The dtype of x and bias should be same")
        call.require(call.bias.dim() == 1, "The bias should be 1D")
        call.require(call.bias.shape[0] == experts, "The bias first dim should be same as x second dim")
    call.documented("the number of experts", experts, range(1, 2049))
    hashed = call.given("input_ids")
    call.require(hashed == call.given("tid2eid"), "input_ids and tid2eid must be both provided or both omitted")
    if hashed:
        call.expect("input_ids", INDICES, [tokens])
        call.expect("tid2eid", INDICES, (*call.tid2eid.shape[:1], call.k))
    _check_norm(call)
    call.one_of("group_select_mode", (_BY_BEST, _BY_BEST_TWO))
    groups = call.group_count
    call.require(groups > 0 and experts % groups == 0, f"group_count={groups} must divide the {experts} experts")
    call.require(0 < call.k_group <= groups, f"k_group must be from 1 to group_count={groups}, but got {call.k_group}")
    most = experts // groups * call.k_group
    call.require(0 < call.k <= most, f"k must be from 1 to the {most} experts of k_group groups, but got {call.k}")
    return [Out((tokens, call.k), x.dtype), Out((tokens, call.k), torch.int32), like(x, torch.float32)]


def _choose(call: Call, scores: Tensor) -> Tensor:
    if call.tid2eid is not None:
        call.expect_within("input_ids", call.input_ids, 0, len(call.tid2eid))
        experts: Tensor = call.tid2eid[call.input_ids].long()
        call.expect_within("tid2eid", experts, 0, scores.shape[1])
        return experts
    if call.bias is not None:  # it moves the choice, and not the weights
        scores = scores + call.bias
    if call.k_group < call.group_count:
        groups = scores.view(len(scores), call.group_count, scores.shape[1] // call.group_count)
        merits = groups.topk(min(1 + call.group_select_mode, groups.shape[2])).values.sum(2)
        left_out = torch.ones_like(merits, dtype=torch.bool).scatter_(1, _best(merits, call.k_group), False)
        scores = groups.masked_fill(left_out[..., None], -torch.inf).flatten(1)
    return _best(scores, call.k)


def _gradients(call: Call, dy: Tensor) -> dict[str, Tensor | None]:
    options = {name: getattr(call, name) for name in ("renorm", "norm_type", "routed_scaling_factor", "eps")}
    return {"x": torch.ops.npu.npu_moe_gating_top_k_backward(call.results[2], dy, call.results[1], **options)}


@operator(
    "npu_moe_gating_top_k",
    _plan,
    backward=Backward(_gradients, saves=(1, 2)),
    limits="Softmax or sigmoid, by groups or by a hash table. The scores are returned even without `out_flag`. "
    "Refused: `renorm`",
)
def gating_top_k(call: Call) -> list[Tensor]:
    scores = call.x.float().sigmoid() if call.norm_type == _SIGMOID else call.x.float().softmax(1)
    experts = _choose(call, scores)
    weights = scores.gather(1, experts)
    if call.norm_type == _SIGMOID:
        weights /= weights.sum(1, keepdim=True) + call.eps
    return [weights.mul_(call.routed_scaling_factor), experts, scores]


def _plan_backward(call: Call) -> list[Out]:
    _check_norm(call)
    call.expect("x_norm", (torch.float32,), ranks=(2,))
    call.expect("grad_y", FLOATS, (call.x_norm.shape[0], *call.grad_y.shape[-1:]))
    call.expect_index("expertIdx", torch.int32, call.grad_y.shape)
    return [like(call.x_norm, call.grad_y.dtype)]


@operator("npu_moe_gating_top_k_backward", _plan_backward)
def gating_top_k_backward(call: Call) -> Tensor:
    scores: Tensor = call.x_norm.float()
    experts, grad = call.expertIdx.long(), call.grad_y.float() * call.routed_scaling_factor
    call.expect_within("expertIdx", experts, 0, scores.shape[1])
    if call.norm_type == _SIGMOID:
        chosen = scores.gather(1, experts)
        total = chosen.sum(1, keepdim=True) + call.eps
        grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
    dlogs = torch.zeros_like(scores).scatter_add_(1, experts, grad).mul_(scores)
    return dlogs - scores * (dlogs if call.norm_type == _SIGMOID else dlogs.sum(1, keepdim=True))
