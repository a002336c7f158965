"""Mixture-of-experts routing, and the grouped matmul."""

import math

import torch
import torch.nn.functional as F

from operator_cases.common import (
    HALF,
    Case,
    dynamic_quant,
    gradients_of,
    int4,
    ints,
    randn,
    to_int8,
    unpack,
)
from operator_cases.quantised import half_weights


def permute(tokens, indices, kept=None):
    copies = sorted(range(indices.numel()), key=lambda copy: indices.flatten()[copy])
    rows = torch.stack([tokens[copy // indices.shape[1]] for copy in copies[:kept]])
    return rows, torch.tensor([copies.index(copy) for copy in range(len(copies))], dtype=torch.int32)


def unpermute(rows, index, probs=None):
    copies = torch.cat([rows, rows.new_zeros(len(index), rows.shape[1])])[index.long()]
    return copies if probs is None else torch.einsum("tkh,tk->th", copies.view(*probs.shape, -1), probs)


def shuffled(count):
    return torch.randperm(count).int()


def summed_copies(grad, index):
    return unpermute(grad, index, torch.ones(5, 2, dtype=grad.dtype))


def gating(x, finished, k):
    weights, experts = x.softmax(-1).topk(k)
    rows = [[choice * len(x) + token for choice in range(k)] for token in range(len(x))]
    return weights, torch.where(finished[:, None], x.shape[1], experts).int(), torch.tensor(rows, dtype=torch.int32)


def init_routing(x, chosen, expert_num, active_expert_range, expert_capacity=0, scale=None, **options):
    k, experts, kind = chosen.shape[1], range(*active_expert_range), options.get("expert_tokens_num_type", 0)
    queues = [[copy for copy in range(chosen.numel()) if chosen.flatten()[copy] == expert] for expert in experts]
    if expert_capacity:
        slots = [slot for queue in queues for slot in (queue + [None] * expert_capacity)[:expert_capacity]]
    else:
        slots = ([copy for queue in queues for copy in queue] + [None] * chosen.numel())[: chosen.numel()]
    rows = torch.stack([x[0] * 0 if copy is None else x[copy // k] for copy in slots])
    by_token = scale if scale is not None and scale.shape == x.shape[:1] else torch.zeros(len(x))
    scales = torch.tensor([0 if copy is None else by_token[copy // k] for copy in slots])
    if options.get("quant_mode") == 0:
        rows, scales = to_int8(rows * scale + options["offset"]), None
    if options.get("quant_mode") == 1:
        owners = [0 if copy is None else chosen.flatten()[copy] - experts[0] for copy in slots]
        rows, scales = dynamic_quant(rows * scale[torch.tensor(owners)])
    counts = torch.tensor([len(queue) for queue in queues])
    pairs = [[expert, len(queue)] for expert, queue in zip(experts, queues, strict=True) if queue]
    report = [counts.cumsum(0), counts, torch.tensor((pairs + [[0, 0]] * expert_num)[:expert_num])][kind]
    index = slots if options.get("row_idx_type") else [slots.index(c) if c in slots else -1 for c in range(len(x) * k)]
    rows = rows.view(expert_num, expert_capacity, -1) if expert_capacity else rows
    return rows, torch.tensor(index, dtype=torch.int32), report, scales if scales is None else scales.double()


def routing_case(label, active=(0, 4), tensors=dict, **options):
    options.update(expert_num=4, active_expert_range=list(active), expert_tokens_num_flag=True)

    def arguments():
        return randn(6, 8), torch.randint(4, (6, 2)).int(), options | tensors()

    return Case("npu_moe_init_routing_v2", arguments, init_routing, label)


def finalize(rows, skip1, skip2, bias, scales, index, experts, mode):
    out, (tokens, k) = skip1 + skip2, scales.shape
    for token in range(tokens):
        for choice in range(k):
            row = index[token * k + choice if mode > 1 else choice * tokens + token]
            answer = 0 if row < 0 else rows.flatten(0, -2)[row]
            out[token] += scales[token, choice] * (answer + bias[experts[token, choice]])
    return out


def finalize_arguments(mode):
    rows, index = (randn(3, 3, 4), shuffled(10) - 1) if mode % 2 else (randn(10, 4), shuffled(10))
    return rows, randn(5, 4), randn(5, 4), randn(3, 4), randn(5, 2), index, torch.randint(3, (5, 2)).int(), mode, {}


def grouped(x, weight, group_list, bias=None, scale=None, per_token_scale=None, **options):
    ends = torch.as_tensor(group_list).cumsum(0) if options.get("group_list_type") else group_list
    parts = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if options.get("group_type") == 2:
        return torch.stack([x[0][:, part] @ weight[0][part] for part in parts])
    weights, results = unpack(weight[0]) if len(weight) == 1 else weight, []
    for group, part in enumerate(parts):
        matrix = weights[group]
        if "antiquant_scale" in options:
            offset, factor = (options[name][0][group] for name in ("antiquant_offset", "antiquant_scale"))
            matrix = half_weights(matrix, factor, offset)
        result = x[0][part].double() @ matrix + (bias[0][group] if bias else 0)
        if scale:
            result = F.silu(result * scale[0][group] * per_token_scale[0][part, None])
        results.append(result)
    return torch.cat(results) if options["split_item"] > 1 else results


def grouped_case(label, x, weight, group_list=(2, 2, 7), overload="npu_grouped_matmul", **options):
    def arguments():
        made = {name: [value()] if callable(value) else value for name, value in options.items()}
        listed = list(group_list) if overload.endswith("List") else torch.tensor(group_list)
        return [x()], weight(), {"group_list": listed, "split_item": 2, "group_type": 0, **made}

    return Case(overload, arguments, grouped, label)


def grouped_gating(x, k, bias=0, k_group=1, group_count=1, group_select_mode=0, norm_type=0, **options):
    scores = 1 / (1 + (-x).exp()) if norm_type else x.exp() / x.exp().sum(1, keepdim=True)
    groups = (scores + bias).unflatten(1, (group_count, -1))
    merits = groups.sort().values[..., -1 - group_select_mode :].sum(2, keepdim=True)
    beaten_by = (merits.mT > merits).sum(2, keepdim=True)
    chosen = torch.where(beaten_by < k_group, groups, -math.inf).flatten(1).topk(k).indices
    chosen = options["tid2eid"][options["input_ids"]] if "tid2eid" in options else chosen
    weights = scores.gather(1, chosen)
    weights = weights / (weights.sum(1, keepdim=True) + options.get("eps", 0)) if norm_type else weights
    return weights * options.get("routed_scaling_factor", 1), chosen.int(), scores


def gating_case(label, tensors=dict, **options):
    def arguments():  # well apart, so that a small change to x changes no choice
        return torch.rand(4, 12).argsort(1) / 4 - 1, 3, options | tensors()

    return Case("npu_moe_gating_top_k", arguments, grouped_gating, label)


def gating_gradient(scores, grad, chosen):
    return gradients_of(lambda x: x.softmax(1).gather(1, chosen.long()), [scores.log()], grad)


CHOSEN = torch.tensor([[2, 0], [1, 2], [0, 3], [2, 1], [3, 0]])


CASES = [
    Case("npu_moe_token_permute", lambda: (randn(5, 4), CHOSEN, {}), permute),
    *(Case("npu_moe_token_permute", lambda n=n: (randn(5, 4), CHOSEN, n, {}), permute, str(n)) for n in (7, -2)),
    Case(
        "npu_moe_token_permute_grad",
        lambda: (randn(5, 4), randn(10, 4), CHOSEN, shuffled(10), {}),
        lambda _, grad, __, index: summed_copies(grad, index),
    ),
    Case(
        "npu_moe_token_permute_grad_v2",
        lambda: (randn(10, 4), shuffled(10), 5, torch.float32, 2, {}),
        lambda grad, index, *_: summed_copies(grad, index),
    ),
    Case("npu_moe_token_unpermute", lambda: (randn(10, 4), shuffled(10), randn(5, 2), {}), unpermute),
    Case("npu_moe_token_unpermute", lambda: (randn(7, 4), shuffled(10), randn(5, 2), {}), unpermute, "dropped"),
    Case("npu_moe_token_unpermute", lambda: (randn(10, 4), shuffled(10), {}), unpermute, "no probs"),
    Case(
        "npu_moe_token_unpermute_grad",
        lambda: (randn(10, 4), randn(5, 4), shuffled(10), randn(5, 2), {}),
        lambda rows, dy, index, probs: gradients_of(
            lambda rows, probs: unpermute(rows, index, probs), (rows, probs), dy
        ),
    ),
    Case("npu_moe_gating_top_k_softmax", lambda: (randn(5, 6), torch.arange(5) % 3 == 1, 2, {}), gating),
    gating_case("softmax", routed_scaling_factor=2.5),
    gating_case("by the best", k_group=2, group_count=4, norm_type=1, eps=0.5),
    gating_case("by the best two", k_group=1, group_count=3, group_select_mode=1, norm_type=1),
    gating_case("biased", lambda: {"bias": ints(12, limit=2).float()}, k_group=2, group_count=4),
    gating_case("hashed", lambda: {"input_ids": torch.tensor([1, 0, 1, 2]), "tid2eid": shuffled(9).long().view(3, 3)}),
    Case(
        "npu_moe_gating_top_k_backward",
        lambda: (randn(5, 4).softmax(1), randn(5, 2), CHOSEN.int(), {}),
        gating_gradient,
    ),
    routing_case("totals", tensors=lambda: {"scale": randn(6)}),
    routing_case("scatter", row_idx_type=1, expert_tokens_num_type=1),
    routing_case("some experts", (1, 3), expert_tokens_num_type=2),
    routing_case("capacity", drop_pad_mode=1, expert_capacity=3, expert_tokens_num_type=1),
    routing_case("static", tensors=lambda: {"scale": torch.tensor([30.0]), "offset": randn(1)}, quant_mode=0),
    routing_case("dynamic", (1, 4), lambda: {"scale": randn(3, 8)}, quant_mode=1),
    *(Case("npu_moe_finalize_routing", lambda m=m: finalize_arguments(m), finalize, f"mode {m}") for m in range(4)),
    grouped_case("rows", lambda: randn(7, 4), lambda: [randn(3, 5, 4).mT]),
    grouped_case("counts", lambda: randn(7, 4), lambda: [randn(3, 4, 5)], (2, 0, 5), group_list_type=1),
    grouped_case("bias", lambda: randn(7, 4), lambda: [randn(3, 4, 5)], bias=lambda: randn(3, 5)),
    grouped_case("terms", lambda: randn(7, 4).t(), lambda: [randn(7, 5)], group_type=2),
    grouped_case("apart", lambda: randn(7, 4), lambda: [randn(4, n) for n in (2, 3, 4)], split_item=0),
    grouped_case(
        "",
        lambda: randn(7, 4),
        lambda: [randn(4, n) for n in (2, 3, 4)],
        overload="npu_grouped_matmul.List",
        split_item=1,
    ),
    grouped_case(
        "int8",
        lambda: ints(7, 16),
        lambda: [ints(3, 16, 5)],
        bias=lambda: ints(3, 5, dtype=torch.int32),
        scale=lambda: randn(3, 5) / 100,
        per_token_scale=lambda: randn(7) / 100,
        act_type=5,
        output_dtype=HALF,
    ),
    grouped_case(
        "int4 weights",
        lambda: randn(7, 64, dtype=HALF),
        lambda: [int4(3, 64, 8)],
        antiquant_scale=lambda: randn(3, 2, 8, dtype=HALF),
        antiquant_offset=lambda: randn(3, 2, 8, dtype=HALF),
    ),
]
