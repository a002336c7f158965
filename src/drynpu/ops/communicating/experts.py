"""Expert parallelism: tokens go to the cards that hold their experts, and come back weighted."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from drynpu.ops.call import HALVES, Call, Out
from drynpu.ops.communicating.groups import named_group
from drynpu.ops.quantize import quantise_rows
from drynpu.ops.registry import operator

_CARDS_PER_SERVER = 8
_ASSIST_WORDS_PER_ROW = 128
_DYNAMIC_QUANTISATION = 2
_OFF_BY_DEFAULT = ("shared_expert_rank_num", "zero_expert_num", "copy_expert_num", "const_expert_num")


def _check_common(call: Call) -> None:
    call.expect("expert_ids", (torch.int32,), ranks=(2,))
    tokens, size = call.expert_ids.shape[0], call.ep_world_size
    call.one_of("ep_rank_id", range(size))
    call.one_of("tp_world_size", (0, 1))
    call.one_of("comm_alg", ("", "fullmesh", "hierarchy"))
    call.require(
        call.moe_expert_num > 0 and call.moe_expert_num % size == 0,
        "moe_expert_num must be a positive multiple of ep_world_size",
    )
    call.require(
        call.global_bs == 0 or call.global_bs >= tokens * size,
        "global_bs must be 0, or ep_world_size times the largest batch",
    )
    call.expect("x_active_mask", (torch.bool,), [tokens], call.expert_ids.shape)
    call.expect("expert_scales", (torch.float32,), call.expert_ids.shape)
    call.refuse_given("elastic_info", "performance_info")
    for name in _OFF_BY_DEFAULT:
        if getattr(call, name):
            call.refuse(name)


def _group(call: Call) -> dist.ProcessGroup:
    group = named_group(call, "group_ep", "ep_world_size")
    call.one_of("ep_rank_id", (group.rank(),))
    return group


def _routes(call: Call) -> tuple[Tensor, Tensor]:
    """The active (token, choice) pairs in the order of their experts, and their number by [rank, its expert]."""
    experts = call.expert_ids.cpu().long()
    active = torch.ones_like(experts, dtype=torch.bool)
    if call.x_active_mask is not None:
        mask = call.x_active_mask.cpu()
        active &= mask if mask.dim() == 2 else mask[:, None]
    call.expect_within("expert_ids", experts[active], 0, call.moe_expert_num)
    pairs = active.flatten().nonzero()[:, 0][experts[active].argsort(stable=True)]
    return pairs.to(call.device), experts[active].bincount(minlength=call.moe_expert_num).view(call.ep_world_size, -1)


def _by_expert(received: Tensor, device: torch.device) -> Tensor:
    """The order that groups by expert the rows which arrive by rank. `received` counts them by [rank, expert]."""
    ranks, experts = received.shape
    owners = torch.arange(experts, device="cpu").repeat(ranks).repeat_interleave(received.flatten())
    return owners.argsort(stable=True).to(device)


def _exchange(rows: Tensor, sent: Tensor, received: Tensor, group: dist.ProcessGroup) -> Tensor:
    arrived = rows.new_empty(int(received.sum()), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received.sum(1).tolist(), sent.sum(1).tolist(), group=group)
    return arrived


def _plan_dispatch(call: Call) -> list[Out]:
    _check_common(call)
    (tokens, choices), size = call.expert_ids.shape, call.ep_world_size
    if call.x.dtype == torch.int32:
        call.refuse("an x of packed int4")
    call.refuse_given("y_dtype", "x_dtype", "scales_dtype")
    call.expect("x", HALVES, ranks=(2,))
    call.expect("x", HALVES, [tokens, call.x.shape[1]])
    call.one_of("quant_mode", (0, _DYNAMIC_QUANTISATION))
    call.one_of("expert_token_nums_type", (0, 1))
    if not call.quant_mode:
        call.forbids("scales", when="when quant_mode is 0")
    call.expect("scales", (torch.float32,), [call.moe_expert_num, call.x.shape[1]])
    all_tokens, own_experts = call.global_bs or tokens * size, call.moe_expert_num // size
    rows = all_tokens * min(own_experts, choices)
    between_servers = 0 if call.expert_scales is None else 2 * all_tokens * choices * (size // _CARDS_PER_SERVER)
    return [
        Out((rows, call.x.shape[1]), torch.int8 if call.quant_mode else call.x.dtype),
        Out((rows,), torch.float32),
        Out((rows * _ASSIST_WORDS_PER_ROW,), torch.int32),
        Out((own_experts,), torch.int64),
        Out((call.moe_expert_num + between_servers,), torch.int32),
        Out((call.tp_world_size,), torch.int32),
        Out((rows,), torch.float32),
    ]


@operator("npu_moe_distribute_dispatch_v2", _plan_dispatch, limits="See [Several cards](distributed.md)")
def _dispatch(call: Call) -> list[Tensor]:
    """The counts say all that the way back needs, so the vendor's opaque assist_info stays zero."""
    group = _group(call)
    pairs, sent = _routes(call)
    counts = torch.empty_like(sent, device=call.device)
    dist.all_to_all_single(counts, sent.to(call.device), group=group)
    received = counts.cpu()
    results = call.allocate(zeroed=True)
    expand_x, dynamic_scales, _, expert_token_nums, ep_recv_counts, _, expand_scales = results
    order = _by_expert(received, call.device)
    call.require(len(order) <= len(expand_x), "more tokens arrived than fit: check global_bs, and for repeated experts")

    def deliver(rows: Tensor, target: Tensor) -> None:
        target[: len(order)] = _exchange(rows, sent, received, group)[order]

    rows = call.x[pairs // call.expert_ids.shape[1]]
    if call.quant_mode:
        smoothing = 1 if call.scales is None else call.scales[call.expert_ids.flatten()[pairs]]
        rows, scales = quantise_rows(rows.float() * smoothing, torch.int8)
        deliver(scales, dynamic_scales)
    deliver(rows, expand_x)
    if call.expert_scales is not None:
        deliver(call.expert_scales.flatten()[pairs], expand_scales)
    expert_token_nums.copy_(received.sum(0) if call.expert_token_nums_type else received.sum(0).cumsum(0))
    ep_recv_counts[: call.moe_expert_num] = received.T.flatten().cumsum(0)
    return results


def _plan_combine(call: Call) -> list[Out]:
    _check_common(call)
    call.expect("expand_x", HALVES, ranks=(2,))
    call.expect("assist_info_for_combine", (torch.int32,), ranks=(1,))
    call.expect("ep_send_counts", (torch.int32,), ranks=(1,))
    call.require(
        len(call.ep_send_counts) >= call.moe_expert_num, "ep_send_counts must be the dispatch's ep_recv_counts"
    )
    call.refuse_given("shared_expert_x", "const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v")
    if call.comm_quant_mode:
        call.refuse("comm_quant_mode")
    return [Out((call.expert_ids.shape[0], call.expand_x.shape[1]), call.expand_x.dtype)]


@operator("npu_moe_distribute_combine_v2", _plan_combine, limits="See [Several cards](distributed.md)")
def _combine(call: Call) -> Tensor:
    group = _group(call)
    pairs, returning = _routes(call)
    totals = call.ep_send_counts[: call.moe_expert_num].cpu().long()
    held = totals.diff(prepend=totals.new_zeros(1)).view(-1, call.ep_world_size).T
    valid = held.min() >= 0 and totals[-1] <= len(call.expand_x)
    call.require(valid, "ep_send_counts must be the dispatch's ep_recv_counts, and fit expand_x")
    order = _by_expert(held, call.device)
    by_rank = call.expand_x.new_empty(len(order), call.expand_x.shape[1])
    by_rank[order] = call.expand_x[: len(order)]
    answers = torch.zeros(call.expert_ids.numel(), by_rank.shape[1], dtype=torch.float32, device=call.device)
    answers[pairs] = _exchange(by_rank, held, returning, group).float() * call.expert_scales.reshape(-1, 1)[pairs]
    return answers.view(*call.expert_ids.shape, by_rank.shape[1]).sum(1)
