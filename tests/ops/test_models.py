"""transformers' models, with the fused operators in place of their own maths."""

import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

import torch_npu
from helpers import assert_same

SIZES = {
    **{"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2},
}


def batch(side):
    mask = (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(3, 97, (3, 9)) * mask
    counted = mask * mask.roll(1, 1)  # a padded position predicts nothing
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(counted == 0, -100)}


def step(model, inputs):
    result = model(**{name: tensor.to(model.device) for name, tensor in inputs.items()})
    result.loss.backward()
    return result.loss.detach(), result.logits.detach(), [parameter.grad for parameter in model.parameters()]


def assert_same_step(found, expected, inputs, tolerance):
    real, options = inputs["attention_mask"].bool(), {"atol": tolerance, "rtol": tolerance}
    assert_same(found[0], expected[0], **options)
    assert_same(found[1][real], expected[1][real], **options)
    for pair in zip(found[2], expected[2], strict=True):
        assert_same(*pair, **options)


def llamas(dtype=torch.float32):
    eager = LlamaForCausalLM(LlamaConfig(**SIZES, attn_implementation="eager")).to(dtype)
    flash = copy.deepcopy(eager).npu()
    flash.set_attn_implementation("flash_attention_2")
    return flash, eager


def calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.key.removeprefix("npu::") for event in profile.key_averages()}


@pytest.mark.parametrize(
    ("side", "dtype", "tolerance"), [("left", torch.float16, 2e-2), ("right", torch.float32, 1e-4)]
)
def test_flash_attention_2_trains_as_eager_does(side, dtype, tolerance):
    (flash, eager), inputs = llamas(dtype), batch(side)
    found, used = calls(lambda: step(flash, inputs))
    assert {"npu_fusion_attention", "npu_fusion_attention_grad"} <= used
    assert_same_step(found, step(eager, inputs), inputs, tolerance)


@pytest.mark.parametrize("rows", [slice(1), slice(3)], ids=["unpadded", "padded"])
def test_flash_attention_2_generates_as_eager_does(rows):
    (flash, eager), inputs = llamas(), batch("left")
    tokens, mask, options = (
        inputs["input_ids"][rows],
        inputs["attention_mask"][rows],
        {"max_new_tokens": 6, "min_new_tokens": 6},
    )
    found, used = calls(lambda: flash.generate(tokens.npu(), attention_mask=mask.npu(), **options))
    assert "npu_fusion_attention" in used
    assert_same(found, eager.generate(tokens, attention_mask=mask, **options))


class GroupedMatmul(torch.autograd.Function):
    """The operator has no backward, so training code writes one with it."""

    @staticmethod
    def product(x, weight, counts, group_type=0):
        options = {"group_list": counts, "group_list_type": 1, "group_type": group_type, "split_item": 3}
        return torch_npu.npu_grouped_matmul([x], [weight], **options)[0]

    @staticmethod
    def forward(ctx, x, weight, counts):
        ctx.save_for_backward(x, weight, counts)
        return GroupedMatmul.product(x, weight, counts)

    @staticmethod
    def backward(ctx, grad):
        x, weight, counts = ctx.saved_tensors
        return GroupedMatmul.product(grad, weight.mT, counts), GroupedMatmul.product(x.t(), grad, counts, 2), None


def fused_experts(self, tokens, chosen, weights):
    counts = torch.bincount(chosen.flatten(), minlength=self.num_experts)
    rows, index = torch_npu.npu_moe_token_permute(tokens, chosen.int())
    rows = torch_npu.npu_swiglu(GroupedMatmul.apply(rows, self.gate_up_proj.mT, counts))
    return torch_npu.npu_moe_token_unpermute(GroupedMatmul.apply(rows, self.down_proj.mT, counts), index, weights)


def test_qwen3_moe_with_its_parts_swapped(monkeypatch):
    config = Qwen3MoeConfig(
        **SIZES, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16, mlp_only_layers=[0]
    )
    plain, inputs = Qwen3MoeForCausalLM(config), batch("right")
    fused, expected = copy.deepcopy(plain).npu(), step(plain, inputs)

    def norm(self, x):
        return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]

    def rotary(query, key, cos, sin):
        return [torch_npu.npu_rotary_mul(x, cos[:, None], sin[:, None]) for x in (query, key)]

    def mlp(self, x):
        return self.down_proj(torch_npu.npu_swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1)))

    monkeypatch.setattr(qwen.Qwen3MoeRMSNorm, "forward", norm)
    monkeypatch.setattr(qwen, "apply_rotary_pos_emb", rotary)
    monkeypatch.setattr(qwen.Qwen3MoeMLP, "forward", mlp)
    monkeypatch.setattr(qwen.Qwen3MoeExperts, "forward", fused_experts)
    found, used = calls(lambda: step(fused, inputs))
    assert {"npu_rms_norm_backward", "npu_rotary_mul", "npu_swiglu_backward", "npu_grouped_matmul"} <= used
    assert_same_step(found, expected, inputs, 1e-4)
