"""The card chooses attention's kernel by rules of its own."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils._pytree import tree_map_only

from helpers import assert_same


def heads(count=2, width=16, dtype=torch.float32):
    return torch.randn(2, count, 5, width, dtype=dtype)


def mask(*shape):
    return torch.ones(shape, dtype=torch.bool)


@pytest.mark.parametrize(
    ("phrase", "refused", "neighbour"),
    [
        ("should be none when is_causal", {"attn_mask": mask(5, 5), "is_causal": True}, {"is_causal": True}),
        (
            "should not be set when is_causal",
            {"attn_mask": mask(5, 5).float(), "is_causal": True},
            {"attn_mask": mask(5, 5).float()},
        ),
        ("kD >= vD", {"value": heads(width=32)}, {"value": heads(width=8)}),
        ("kD >= vD", {"value": heads(width=20)}, {"value": heads(width=19)}),  # which takes the math path
        ("keep_prob", {"dropout_p": 1.0}, {"dropout_p": 0.0}),
        ("unsupported atten_mask shape", {"attn_mask": mask(5)}, {"attn_mask": mask(1, 5)}),
    ],
)
def test_what_the_card_refuses(phrase, refused, neighbour):
    inputs = {"query": heads(), "key": heads(), "value": heads()}
    with pytest.raises(RuntimeError, match=phrase):
        attend(**tree_map_only(torch.Tensor, torch.Tensor.npu, inputs | refused))
    result = attend(**tree_map_only(torch.Tensor, torch.Tensor.npu, inputs | neighbour))
    assert_same(result, attend(**inputs | neighbour))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_fused_kernel_groups_heads_unasked_and_the_math_path_does_not(backend):
    query, key = heads(4).npu().requires_grad_(), heads(2).npu()
    torch._dynamo.reset()
    form = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend
    assert_same(form(query, key, key), attend(query.cpu(), key.cpu(), key.cpu(), enable_gqa=True))
    with pytest.raises(RuntimeError):
        form(query, key, key, mask(5, 5).float().npu())


@pytest.mark.parametrize("backend", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH])
def test_the_choice_of_a_backend_changes_nothing(backend):
    x = heads(dtype=torch.float16).npu()
    expected = attend(x, x, x)
    with sdpa_kernel(backend):
        assert torch.equal(attend(x, x, x), expected) and attend(x, x, x, dropout_p=0.1).is_npu
        assert not torch.backends.cuda.flash_sdp_enabled()
