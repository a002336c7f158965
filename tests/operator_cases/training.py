"""Norms, activations, losses, casts and dense attention."""

import math

import torch
import torch.nn.functional as F

from operator_cases.common import (
    HALF,
    Case,
    attention,
    cases,
    gradients_of,
    qkv,
    randn,
    rms_norm,
    rotary,
)


def add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, *_):
    x = x1 + x2
    mean, rstd = x.mean(-1, keepdim=True), 1 / (x.var(-1, correction=0, keepdim=True) + epsilon).sqrt()
    return (x - mean) * rstd * gamma + beta, mean, rstd, x


def layer_norm_backward_arguments():
    x1, x2, gamma = randn(3, 8), randn(3, 8), randn(8)
    _, mean, rstd, _ = add_layer_norm(x1, x2, gamma, gamma)
    return randn(3, 8), x1, x2, rstd, mean, gamma, None, {}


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


def fusion(query, key, value, heads, layout, scale):
    out, peak, total = attention(query, key, value, scale)
    return out, peak.expand(-1, -1, -1, 8), total.expand(-1, -1, -1, 8)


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


TARGET = torch.tensor([0, 3, 1, 4, 3])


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
]
