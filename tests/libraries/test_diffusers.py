from unittest import mock

import diffusers
import pytest
import torch
import transformers

from helpers import assert_same
from libraries.models import SIZES, TEXTS, WORDS, computing_on, tokenizer


def stable_diffusion(scheduler="DDIMScheduler"):
    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, cross_attention_dim=32, attention_head_dim=2, **blocks,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **blocks
    )
    config = transformers.CLIPTextConfig(**SIZES, vocab_size=len(WORDS), bos_token_id=1, eos_token_id=2)
    pipeline = diffusers.StableDiffusionPipeline(
        vae.eval(), transformers.CLIPTextModel(config).eval(), tokenizer(), unet.eval(),
        getattr(diffusers, scheduler)(steps_offset=1), None, None, requires_safety_checker=False,
    )  # fmt: skip
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def paint(pipeline, noise_from="cpu", seed=0):
    generator = torch.Generator(noise_from).manual_seed(seed)
    return pipeline(TEXTS[0], num_inference_steps=4, generator=generator, output_type="pt").images


def paint_on_cpu(pipeline):
    # Wherever torch_npu is installed, diffusers calls npu_geglu, even on CPU tensors.
    with mock.patch("diffusers.models.activations.is_torch_npu_available", return_value=False):
        return paint(pipeline)


@pytest.mark.parametrize(
    "scheduler",
    ["DDIMScheduler", "EulerAncestralDiscreteScheduler", "DPMSolverMultistepScheduler", "UniPCMultistepScheduler"],
)
def test_the_picture_is_the_cpus(scheduler):
    picture = paint(stable_diffusion(scheduler).to("npu"))
    assert_same(picture, paint_on_cpu(stable_diffusion(scheduler)), rtol=0, atol=1e-3)


def test_half_precision():
    picture = paint(stable_diffusion().to("npu", torch.float16))
    assert_same(picture, paint_on_cpu(stable_diffusion().to(torch.float16)), rtol=0, atol=0.03)


def test_noise_from_the_cards_generator():
    pipeline = stable_diffusion().to("npu")
    assert_same(paint(pipeline, "npu"), paint(pipeline, "npu").cpu())
    assert not torch.equal(paint(pipeline, "npu"), paint(pipeline, "npu", seed=1))


@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloading_finds_the_card(offload):
    pipeline = stable_diffusion()
    expected = paint_on_cpu(pipeline)
    getattr(pipeline, offload)()
    with computing_on("npu"):
        assert_same(paint(pipeline), expected, rtol=0, atol=1e-3)


def test_attention_through_the_vendors_operator():
    expected = paint_on_cpu(stable_diffusion().to(torch.float16))
    pipeline = stable_diffusion().to("npu", torch.float16)
    pipeline.unet.set_attn_processor(diffusers.models.attention_processor.AttnProcessorNPU())
    assert_same(paint(pipeline), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("backend", ["native", "_native_npu"])
def test_a_flux_transformer(backend):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    inputs = (
        torch.randn(1, 9, 4),
        torch.randn(1, 5, 8),
        torch.randn(1, 8),
        torch.ones(1),
        torch.rand(9, 3),
        torch.rand(5, 3),
    )
    expected = model(*inputs).sample
    model.to("npu").set_attention_backend(backend)
    try:
        assert_same(model(*(tensor.to("npu") for tensor in inputs)).sample, expected, rtol=1e-4, atol=1e-4)
    finally:
        model.set_attention_backend("native")  # the choice is global
