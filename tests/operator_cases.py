"""For every recorded operator: arguments, and a second, naive formula that takes them on the host in float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only


class Case(NamedTuple):
    overload: str
    arguments: Callable  # gives the positional arguments, then a dict of keywords
    naive: Callable  # gives the leading results; None is not compared
    label: str = ""

    def __str__(self):
        return f"{self.overload}-{self.label}" if self.label else self.overload


def to_npu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().npu(), tree)


def to_double(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().double() if x.is_floating_point() else x, tree)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def ints(*shape, limit=128, dtype=torch.int8):
    return torch.randint(-limit, limit, shape, dtype=dtype)


def gradients_of(function, inputs, grad):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*inputs), inputs, grad)


def attention(query, key, value, scale, hidden=None, bias=0, kept=1, sink=None):
    """On [batch, heads, length, width]. Gives the result, and each row's largest score and sum."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * scale + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    if sink is not None:
        scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    peak = scores.detach().amax(-1, keepdim=True)
    terms = (scores - peak.nan_to_num(neginf=0)).exp()
    total = terms.sum(-1, keepdim=True)
    return (terms[..., : key.shape[2]] / total.clamp(min=1e-300) * kept) @ value, peak, total


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = 1 / (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon).sqrt()
    return x * rstd * gamma, rstd


def add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, *_):
    x = x1 + x2
    mean, rstd = x.mean(-1, keepdim=True), 1 / (x.var(-1, correction=0, keepdim=True) + epsilon).sqrt()
    return (x - mean) * rstd * gamma + beta, mean, rstd, x


def layer_norm_backward_arguments():
    x1, x2, gamma = randn(3, 8), randn(3, 8), randn(8)
    _, mean, rstd, _ = add_layer_norm(x1, x2, gamma, gamma)
    return randn(3, 8), x1, x2, rstd, mean, gamma, None, {}


def rotation(width, mode):
    matrix = torch.zeros(width, width)
    for pair in range(width // 2):
        first, second = (pair, pair + width // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[first, second], matrix[second, first] = 1, -1
    return matrix


def rotary(x, cos, sin, mode="half"):
    return x * cos + x @ rotation(x.shape[-1], mode).to(x) * sin


def swiglu(x, dim=-1):
    gate, value = x.chunk(2, dim)
    return gate / (1 + (-gate).exp()) * value


def clipped_swiglu(x, group_index, limit, interleaved):
    gate, value = (x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, 1)
    gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return fast_gelu(gate) * (value + 1) * (torch.arange(len(x)) < group_index.sum())[:, None]


def gelu(x, approximate="none"):
    if approximate == "none":
        return x / 2 * (1 + (x / math.sqrt(2)).erf())
    return x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def geglu(x, dim=-1, approximate=1, left=False):
    value, gate = x.chunk(2, dim)[:: -1 if left else 1]
    gate = gelu(gate, "tanh" if approximate else "none")
    return value * gate, gate


def fast_gelu(x):
    return x / (1 + (-1.702 * x).exp())


def masked_softmax(x, mask, scale, fixed=False):
    return torch.where(torch.ones(x.shape[-2:]).triu(1) > 0 if fixed else mask, -1e4, x * scale).softmax(-1)


def softmax_backward_arguments():
    mask = randn(4, 8) > 1
    return randn(2, 4, 8), masked_softmax(randn(2, 4, 8), mask, 0.5), mask, 0.5, False, {}


def cross_entropy(x, target, weight, reduction, ignore_index, smoothing):
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    return F.cross_entropy(x, target, weight, **options).reshape(-1), x.log_softmax(1)


def adamw(power1, power2, lr, decay, beta1, beta2, eps, grad, largest, amsgrad, maximize, out):
    parameter = torch.nn.Parameter(out[0].clone())
    optimizer = torch.optim.AdamW([parameter], lr, (beta1, beta2), eps, decay, amsgrad, maximize=maximize)
    state = {"step": torch.tensor(2.0), "exp_avg": out[1].clone(), "exp_avg_sq": out[2].clone()}
    optimizer.state[parameter], parameter.grad = {**state, "max_exp_avg_sq": largest}, grad
    optimizer.step()
    return parameter.detach(), state["exp_avg"], state["exp_avg_sq"]


def adamw_arguments(amsgrad):
    scalars, out = (0.9**2, 0.99**2, 0.1, 0.2, 0.9, 0.99, 1e-3), [randn(9), randn(9), torch.rand(9)]
    return *scalars, randn(9), torch.rand(9) if amsgrad else None, amsgrad, amsgrad, {"out": out}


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


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def pack(values):
    words = sum((values[..., place::8].long() % 16) * 16**place for place in range(8))
    return torch.where(words >= 2**31, words - 2**32, words).int()


def unpack(words):
    if words.dtype != torch.int32:
        return words.double()
    if words.stride(-1) != 1:
        return unpack(words.mT).mT
    digits = torch.stack([words.long() // 16**place % 16 for place in range(8)], -1).flatten(-2)
    return torch.where(digits > 7, digits - 16, digits).double()


def int4(*shape):
    return pack(ints(*shape, limit=8))


def dynamic_block_quant(x):
    values, scales = zip(*map(dynamic_quant, x.split(128, -1)), strict=True)
    return torch.cat(values, -1), torch.stack(scales, -1)


def dynamic_quant(x, top=127):
    scale = x.abs().amax(-1) / top
    values = (x / scale[..., None]).nan_to_num()
    return to_int8(values) if top == 127 else pack(values.round()), scale


def packed_scale(scale, offset=0):
    return (scale.float().view(torch.int32).long() % 2**32) // 2**13 * 2**13 + 2**46 + offset % 512 * 2**37


def by_group(factor, terms):
    return factor.repeat_interleave(-(-terms // len(factor) // 32) * 32, 0)[:terms] if factor.dim() == 2 else factor


def half_weights(matrix, scale, offset):
    scale, offset = (by_group(factor, len(matrix)).half() for factor in (scale, offset))
    return ((matrix.half() + offset) * scale).double()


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


def fusion(query, key, value, heads, layout, scale):
    out, peak, total = attention(query, key, value, scale)
    return out, peak.expand(-1, -1, -1, 8), total.expand(-1, -1, -1, 8)


def qkv(rows=5, dtype=torch.float32):
    return randn(2, 4, rows, 8, dtype=dtype), randn(2, 2, 6, 8, dtype=dtype), randn(2, 2, 6, 8, dtype=dtype)


def fusion_grad_arguments():
    inputs = qkv()
    out, peak, total = fusion(*inputs, 4, "BNSD", 0.3)
    options = {"softmax_max": peak, "softmax_sum": total, "attention_in": out, "scale_value": 0.3}
    return *inputs, randn(2, 4, 5, 8), 4, "BNSD", options


def fusion_grad(query, key, value, dy, *_, **__):
    return gradients_of(lambda *inputs: attention(*inputs, 0.3)[0], (query, key, value), dy)


def inference_case(overload, rows, scale_name, extra=dict):
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", scale_name: 0.3}
    return Case(overload, lambda: (*qkv(rows, HALF), options | extra()), lambda *x, **_: attention(*x, 0.3)[0])


def cases(names, arguments, naive, label=""):
    return [Case(name, arguments, naive, label) for name in names.split()]


HALF = torch.float16
TARGET = torch.tensor([0, 3, 1, 4, 3])
CHOSEN = torch.tensor([[2, 0], [1, 2], [0, 3], [2, 1], [3, 0]])
CASES = [
    Case("npu_rms_norm", lambda: (randn(2, 3, 8), randn(8), 0.1, {}), rms_norm),
    Case("npu_rms_norm", lambda: (randn(3, 2, 8).transpose(0, 1), randn(3, 8), {}), rms_norm, "two axes"),
    Case("npu_rms_norm", lambda: (randn(8), randn(8), {}), rms_norm, "one row"),
    Case(
        "npu_rms_norm_backward",
        lambda: (randn(3, 8), x := randn(3, 8), gamma := randn(8), rms_norm(x, gamma)[1], {}),
        lambda dy, x, gamma, _: gradients_of(lambda *inputs: rms_norm(*inputs)[0], (x, gamma), dy),
    ),
    Case("npu_gemma_rms_norm", lambda: (randn(3, 8), randn(8), {}), lambda x, gamma: rms_norm(x, 1 + gamma)),
    Case(
        "npu_add_rms_norm",
        lambda: (randn(3, 8), randn(3, 8), randn(8), {}),
        lambda x1, x2, gamma: (*rms_norm(x1 + x2, gamma), x1 + x2),
    ),
    Case("npu_add_layer_norm", lambda: (randn(3, 8), randn(3, 8), randn(8), randn(8), 0.1, True, {}), add_layer_norm),
    Case(
        "npu_add_layer_norm_backward",
        layer_norm_backward_arguments,
        lambda dy, x1, x2, rstd, mean, gamma, _: gradients_of(
            lambda *inputs: add_layer_norm(*inputs)[0], (x1, x2, gamma, gamma), dy
        ),
    ),
    *(
        Case("npu_rotary_mul", lambda m=m: (randn(2, 3, 4, 8), randn(1, 3, 1, 8), randn(1, 3, 1, 8), m, {}), rotary, m)
        for m in ("half", "interleave")
    ),
    Case(
        "npu_rotary_mul_backward",
        lambda: (randn(3, 4, 8), randn(3, 4, 8), randn(3, 1, 8), randn(3, 1, 8), {}),
        lambda dy, *inputs: gradients_of(rotary, inputs, dy),
    ),
    Case(
        "npu_apply_rotary_pos_emb",
        lambda: (randn(2, 3, 4, 64), randn(2, 3, 2, 64), randn(2, 3, 1, 64), randn(2, 3, 1, 64), {}),
        lambda query, key, *factors: (rotary(query, *factors), rotary(key, *factors)),
    ),
    Case("npu_swiglu", lambda: (randn(3, 8), {}), swiglu),
    Case("npu_swiglu", lambda: (randn(3, 4, 5), 1, {}), swiglu, "middle"),
    Case("npu_swiglu_backward", lambda: (randn(3, 4), randn(3, 8), {}), lambda dy, x: gradients_of(swiglu, [x], dy)),
    *(
        Case(
            "npu_clipped_swiglu",
            lambda flag=flag: (randn(5, 8), {"group_index": torch.tensor([1, 3]), "limit": 0.8, "interleaved": flag}),
            clipped_swiglu,
            f"interleaved {flag}",
        )
        for flag in (True, False)
    ),
    Case("npu_geglu", lambda: (randn(3, 8), {}), geglu),
    Case("npu_geglu", lambda: (randn(4, 3), 0, 0, True, {}), geglu, "left"),
    Case(
        "npu_geglu_grad",
        lambda: (randn(3, 4), x := randn(3, 8), geglu(x)[1], {}),
        lambda dy, x, _: gradients_of(lambda x: geglu(x)[0], [x], dy),
    ),
    *(
        Case("npu_gelu", lambda form=form: (randn(3, 8), {"approximate": form}), gelu, form)
        for form in ("none", "tanh")
    ),
    Case("npu_gelu_backward", lambda: (randn(8), randn(8), {}), lambda dy, x: gradients_of(gelu, [x], dy)),
    *cases("npu_fast_gelu fast_gelu", lambda: (randn(8, 3).t(), {}), fast_gelu),
    Case("npu_fast_gelu_backward", lambda: (randn(8), randn(8), {}), lambda dy, x: gradients_of(fast_gelu, [x], dy)),
    *(
        Case(
            "npu_scaled_masked_softmax",
            lambda fixed=fixed: (randn(2, 2, 4, 4), randn(2, 1, 4, 4) > 1, 0.5, fixed, {}),
            masked_softmax,
            f"fixed {fixed}",
        )
        for fixed in (False, True)
    ),
    Case(
        "npu_scaled_masked_softmax_backward",
        softmax_backward_arguments,
        lambda dy, y, mask, scale, _: (dy - (dy * y).sum(-1, keepdim=True)) * y * scale,
    ),
    *(
        Case(
            "npu_cross_entropy_loss",
            lambda r=r, s=s: (randn(5, 6), TARGET, torch.rand(6), r, 3, s, {}),
            cross_entropy,
            r,
        )
        for r, s in (("mean", 0.1), ("sum", 0.0), ("none", 0.2))
    ),
    Case(
        "npu_cross_entropy_loss_backward",
        lambda: (randn(1), randn(5, 6).log_softmax(1), TARGET, {}),
        lambda grad, log_prob, target: (log_prob.exp() - F.one_hot(target, 6)) * grad / 5,
    ),
    *(Case("npu_apply_adam_w.out", lambda f=f: adamw_arguments(f), adamw, f"amsgrad {f}") for f in (False, True)),
    *cases("npu_format_cast _npu_format_cast", lambda: (randn(3, 8), 29, {}), lambda x, _: x),
    Case("_npu_format_cast.aclnn", lambda: (randn(8, 3).t(), 29, 3, {}), lambda x, *_: x),
    Case("npu_format_cast.Tensor", lambda: (randn(3, 8), randn(2), {}), lambda x, _: x),
    Case("npu_format_cast_.acl_format", lambda: (randn(3, 8), 29, {}), lambda x, _: x),
    Case("npu_format_cast_", lambda: (randn(3, 8), randn(3, 8), {}), lambda _, source: source),
    Case("npu_dtype_cast", lambda: (randn(3, 8), torch.bfloat16, {}), lambda x, _: x),
    *cases("npu_fusion_attention npu_fusion_attention_v3", lambda: (*qkv(), 4, "BNSD", {"scale": 0.3}), fusion),
    *cases("npu_fusion_attention_grad npu_fusion_attention_grad_v3", fusion_grad_arguments, fusion_grad),
    inference_case("npu_fused_infer_attention_score", 5, "scale"),
    inference_case(
        "npu_fused_infer_attention_score.out", 5, "scale", lambda: {"out": [randn(2, 4, 5, 8, dtype=HALF), randn(1)]}
    ),
    inference_case("npu_prompt_flash_attention", 5, "scale_value"),
    inference_case("npu_incre_flash_attention", 1, "scale_value"),
    Case(
        "_npu_dropout_gen_mask.Tensor",
        lambda: (randn(1), [5, 8], 0.0, 1, 0, {}),
        lambda *_: torch.tensor([255] * 5 + [0] * 11, dtype=torch.uint8),
    ),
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
    Case("npu_moe_gating_top_k_softmax", lambda: (randn(5, 6), TARGET == 3, 2, {}), gating),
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
    Case(
        "npu_quantize",
        lambda: (randn(3, 4, 5), torch.rand(4) / 30, ints(4, limit=9), torch.qint8, {}),
        lambda x, scales, zeros, _: to_int8(x / scales[:, None] + zeros[:, None]),
    ),
    Case(
        "npu_quantize",
        lambda: (randn(3, 16), randn(3, 1) * 9, None, torch.quint4x2, -2, False, {}),
        lambda x, scales, *_: pack((x * scales).round().clamp(-8, 7)),
        "int4",
    ),
    Case("npu_dynamic_block_quant", lambda: (randn(2, 2, 130, dtype=HALF), {}), dynamic_block_quant),
    Case("npu_dynamic_quant", lambda: (randn(2, 3, 16, dtype=HALF), {}), dynamic_quant),
    Case(
        "npu_dynamic_quant",
        lambda: (
            randn(5, 16, dtype=HALF),
            {
                "smooth_scales": randn(3, 16, dtype=HALF),
                "group_index": torch.tensor([2, 2, 5], dtype=torch.int32),
                "dst_type": torch.quint4x2,
            },
        ),
        lambda x, smooth_scales, **_: dynamic_quant(x * smooth_scales[[0, 0, 2, 2, 2]], 7),
        "int4",
    ),
    Case(
        "npu_trans_quant_param",
        lambda: (randn(4), torch.tensor([-300, -2.6, 0, 999]), {}),
        lambda scale, _: packed_scale(scale, torch.tensor([-256, -3, 0, 255])),
    ),
    Case("npu_convert_weight_to_int4pack", lambda: (ints(3, 16, limit=8, dtype=torch.int32), {}), pack),
    Case(
        "npu_quant_matmul",
        lambda: (ints(2, 3, 3000).abs(), ints(3000, 4).abs(), randn(1), {"output_dtype": torch.int32}),
        lambda x1, x2, *_, **__: (x1.long() @ x2.long()).int(),
        "exact",
    ),
    Case(
        "npu_quant_matmul",
        lambda: (ints(3, 16), ints(16, 4), packed_scale(torch.tensor([2**-9]), -5), {"bias": ints(4).int()}),
        lambda x1, x2, _, bias: to_int8((x1.double() @ x2.double() + bias) / 2**9 - 5),
        "packed scale",
    ),
    Case(
        "npu_quant_matmul",
        lambda: (
            int4(3, 16),
            int4(4, 16).t(),
            randn(4),
            {"pertoken_scale": randn(3), "bias": randn(4), "output_dtype": HALF},
        ),
        lambda x1, x2, scale, pertoken_scale, bias, **_: (
            unpack(x1) @ unpack(x2) * scale * pertoken_scale[:, None] + bias
        ),
        "int4",
    ),
    Case(
        "npu_quant_matmul",
        lambda: (
            *(ints(3, 64), int4(64, 8), randn(2, 8) / 9),
            {"offset": randn(8), "pertoken_scale": randn(3, 1), "output_dtype": HALF, "group_sizes": [0, 0, 32]},
        ),
        lambda x1, x2, scale, offset, pertoken_scale, **_: (
            ((x1.double() - 8) @ (unpack(x2) * by_group(scale, 64)) + offset) * pertoken_scale
        ),
        "int8 by int4",
    ),
    Case(
        "npu_weight_quant_batchmatmul",
        lambda: (randn(3, 80, dtype=HALF), int4(80, 8), *randn(2, 3, 8, dtype=HALF), {"antiquant_group_size": 32}),
        lambda x, weight, scale, offset, **_: x @ half_weights(unpack(weight), scale, offset),
        "int4 groups",
    ),
    Case(
        "npu_weight_quant_batchmatmul",
        lambda: (
            *(randn(3, 16, dtype=HALF), ints(16, 4), randn(4, dtype=HALF), None),
            *(randn(4) / 9, randn(4), randn(4, dtype=HALF), {}),
        ),
        lambda x, weight, scale, _, factor, offset, bias: to_int8(
            (x @ (weight * scale.half()).double() + bias) * factor + offset
        ),
        "int8 result",
    ),
]
