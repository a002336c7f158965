"""At level 3, a sample's bits depend neither on its batch nor on the thread count."""

import pytest
import torch

import drynpu
import torch_npu
from operator_cases import CASES

pytestmark = pytest.mark.filterwarnings(
    "error:.*cannot keep its promise",
    "ignore:Cannot create tensor",
)


@pytest.fixture(autouse=True)
def level_3():
    with torch_npu.npu.npugraph_ex.scope.deterministic(3):
        yield


def causal(query, key, value):
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    return torch_npu.npu_fusion_attention(query, key, value, 2, "BSH", atten_mask=mask, sparse_mode=3, scale=0.1)[0]


def experts(x):
    weights = torch.linspace(-9, 9, 4 * 74 * 74, device="npu").sin().view(4, 74, 74).to(x.dtype)
    probs, chosen, _ = torch_npu.npu_moe_gating_top_k_softmax(x[..., :4].flatten(0, 1), None, 3)
    rows, index = torch_npu.npu_moe_token_permute(x.flatten(0, 1), chosen)
    options = {"group_list": chosen.flatten().bincount(minlength=4), "group_list_type": 1, "group_type": 0}
    (rows,) = torch_npu.npu_grouped_matmul([rows], [weights], split_item=2, **options)
    return torch_npu.npu_moe_token_unpermute(rows, index, probs).view(x.shape)


MODELS = {
    "rms_norm": lambda x: torch_npu.npu_rms_norm(x, x.new_full([74], 1.1))[0],
    "layer_norm": lambda x: torch_npu.npu_add_layer_norm(x, x, x.new_ones(74), x.new_ones(74))[0],
    "swiglu": torch_npu.npu_swiglu,
    "geglu": lambda x: torch_npu.npu_geglu(x)[0],
    "rotary": lambda x: torch_npu.npu_rotary_mul(x, x.cos(), x.sin()),
    "attention": lambda x: causal(x, x, x),
    "inference": lambda x: torch_npu.npu_prompt_flash_attention(*[x.half()] * 3, num_heads=2, scale_value=0.1),
    "experts": experts,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_batch_invariance(name, dtype):
    assert drynpu.check_invariance(MODELS[name], torch.randn(3, 131, 74, dtype=dtype).npu())


def test_decoding_a_token_alone_changes_no_bit():
    query, key, value = torch.randn(3, 1, 150, 74).npu()
    whole = causal(query, key, value)
    for end in (1, 77, 150):
        assert torch.equal(causal(query[:, end - 1 : end], key[:, :end], value[:, :end]), whole[:, end - 1 : end])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_formula_uses_only_operators_that_keep_the_promise(case):
    *args, kwargs = case.arguments()
    assert case.run(args, kwargs)[0].is_npu
