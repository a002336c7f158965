"""Past a limit of the card's, a call fails as it does there. Allowed, it gives the true result."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_npu
from agreement import findings_of
from drynpu import enforce
from drynpu.findings.policy import Policy
from drynpu.ops import rotary_tables
from helpers import assert_same
from operator_cases import CASES, ints, randn, to_npu
from operator_cases.common import BFLOAT, HALF, attention, qkv, rotary
from sweeps import sampled

NZ = 29


@pytest.fixture
def allowed(monkeypatch):
    monkeypatch.setattr(enforce, "policy", lambda: Policy(frozenset({"fused-limit"}), False))


def rules_met(function, *args):
    return {rule: count for (rule, _, _), count in findings_of(function, *args)[1].items()}


def packed(width=128, ends=(12,), into_out=False):
    x = randn(12, 2, width, dtype=HALF)
    options = {"num_heads": 2, "input_layout": "TND", "actual_seq_lengths": ends, "actual_seq_lengths_kv": ends}
    expected, head = torch.zeros_like(x), x[None, : ends[0]].transpose(1, 2).double()
    expected[: ends[0]] = attention(head, head, head, 1.0)[0][0].transpose(0, 1)

    def call(x):
        if not into_out:
            return torch_npu.npu_fused_infer_attention_score(x, x, x, **options)[0]
        out = [torch.empty_like(x), x.new_empty(0)]
        return torch_npu.npu_fused_infer_attention_score.out(x, x, x, out=out, **options)[0]

    return call, [x], expected


def padding_mask():
    inputs, mask = qkv(), torch.arange(6).expand(2, 1, 1, 6) > 3
    expected = attention(*inputs, 1.0, mask)[0]
    return lambda *x: torch_npu.npu_fusion_attention(*x[:3], 4, "BNSD", atten_mask=x[3])[0], [*inputs, mask], expected


def wide_value():
    inputs = [*qkv()[:2], randn(2, 2, 6, 16)]
    return lambda *x: torch_npu.npu_fusion_attention(*x, 4, "BNSD")[0], inputs, attention(*inputs, 1.0)[0]


def quantised_product(weight):
    x, scale = ints(2, len(weight)), torch.ones(1)
    expected = (x.double() @ weight.double()).int()
    return lambda *args: torch_npu.npu_quant_matmul(*args, output_dtype=torch.int32), [x, weight, scale], expected


def one_group():
    x, weight, scale = randn(2, 64, dtype=HALF), ints(64, 8, limit=4), torch.ones(1, 8, dtype=HALF)
    expected = (x.double() @ weight.double()).half()
    operator = torch_npu.npu_weight_quant_batchmatmul
    return lambda *args: operator(*args, antiquant_group_size=64), [x, weight, scale], expected


def narrow_rotary():
    x, cos, sin = randn(1, 3, 2, 32), randn(1, 3, 1, 32), randn(1, 3, 1, 32)
    expected = rotary(x, cos, sin)
    return lambda x, *angles: torch_npu.npu_apply_rotary_pos_emb(x * 1, x * 1, *angles)[0], [x, cos, sin], expected


LIMITS = {
    r"561002.*queryT\(12\) must be equal to the last element of actualSequenceLengthQ\(11\)": lambda: packed(ends=[11]),
    r"queryT\(12\)": lambda: packed(ends=[10], into_out=True),
    r"561002.*queryD\(256\), keyD\(256\) and valueD\(256\) must be": lambda: packed(width=256),
    "561103.*get unsupported atten_mask shape": padding_mask,
    "head size of value": wide_value,
    "aclnnQuantMatmulV5 failed, error code is 161002.* x2 in memory is 65536": lambda: quantised_product(
        ints(4, 65536)
    ),
    "x1 in memory is 65536": lambda: quantised_product(ints(2, 65536).t()),
    "antiquant_group_size can be either 0 or a multiple of 32": one_group,
    "must be 128 or 64": narrow_rotary,
}


@pytest.mark.parametrize("message", LIMITS)
def test_a_limit(message, request):
    function, inputs, expected = LIMITS[message]()
    with pytest.raises(RuntimeError, match=rf"(?s){message}.*\[fused-limit\]"):
        function(*to_npu(inputs))
    assert rules_met(function, *to_npu(inputs))["fused-limit"] == 1
    request.getfixturevalue("allowed")
    assert_same(function(*to_npu(inputs)), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("make", [padding_mask, narrow_rotary, lambda: packed(ends=[10], into_out=True)])
def test_compiled_code_meets_a_limit_once_a_run(make):
    function, inputs, _ = make()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert [rules_met(compiled, *to_npu(inputs)) for _ in range(2)] == [{"fused-limit": 1}] * 2


def test_a_backward_pass_does_not_meet_the_limit_again():
    function, (query, *others), _ = padding_mask()
    on_npu = query.npu().requires_grad_()
    assert rules_met(lambda: function(on_npu, *to_npu(others)).sum().backward()) == {"fused-limit": 1}
    attention(query.requires_grad_(), *others[:2], 1.0, others[2])[0].sum().backward()
    assert_same(on_npu.grad, query.grad, rtol=1e-4, atol=1e-4)


def test_a_long_axis_that_is_not_along_memory_passes():
    function, inputs, expected = quantised_product(ints(65536, 4).t())
    assert_same(function(*to_npu(inputs)), expected)


def test_int4_weights_in_tiles_take_two_group_sizes(monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    weight = torch_npu.npu_convert_weight_to_int4pack(torch_npu.npu_format_cast(ints(128, 64, limit=8).int().npu(), NZ))
    x, scale = to_npu([randn(2, 128, dtype=HALF), randn(4, 64, dtype=HALF)])
    assert torch_npu.npu_weight_quant_batchmatmul(x, weight, scale[:2], antiquant_group_size=64).is_npu
    with pytest.raises(RuntimeError, match="antiquantGroupSize should be 128 or 64"):
        torch_npu.npu_weight_quant_batchmatmul(x, weight, scale, antiquant_group_size=32)


def test_a_dtype_is_refused_in_the_kernels_words():
    logits, p, k = to_npu([randn(2, 64, dtype=BFLOAT), torch.ones(2), torch.ones(2).int()])
    with pytest.raises(RuntimeError, match=r"(?s)aclnnApplyTopKTopP failed.*161002.*for DT_FLOAT\b.*ERR00100"):
        torch_npu.npu_top_k_top_p(logits, p, k)


OTHER_DTYPES = {torch.float32: [HALF], HALF: [torch.float32], BFLOAT: [torch.float32]}
OTHER_DTYPES |= {torch.int32: [torch.int64], torch.int64: [torch.int32]}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", sampled(CASES, 30), ids=str)
def test_a_dtype_that_can_be_allowed_gives_the_same_values(case):
    leaves, structure = tree_flatten(case.arguments())

    def run(values):
        *args, kwargs = tree_unflatten(values, structure)
        torch.npu.manual_seed(0)
        return [each.cpu() for each in case.run(args, kwargs) if isinstance(each, torch.Tensor)]

    for at, leaf in enumerate(leaves):
        for dtype in OTHER_DTYPES.get(leaf.dtype, ()) if isinstance(leaf, torch.Tensor) else ():
            own, other = (
                [*leaves[:at], value, *leaves[at + 1 :]] for value in (leaf.to(dtype).to(leaf), leaf.to(dtype))
            )
            try:
                results, found = findings_of(run, other)
            except RuntimeError as error:
                assert "[fused-arguments]" in str(error)
                continue
            if any(rule == "fused-limit" for rule, _, _ in found):
                for result, wanted in zip(results, run(own), strict=True):
                    slack = 0.05 * wanted.abs().nan_to_num(posinf=0).max() if wanted.numel() else 0
                    slack = float(slack) if wanted.is_floating_point() else 1
                    torch.testing.assert_close(result.to(wanted), wanted, rtol=0.05, atol=slack, equal_nan=True)


def test_a_size_that_only_the_docs_forbid_is_a_note():
    def turn(width):
        x = randn(1, 1, 2, width, dtype=HALF).npu()
        return torch_npu.npu_interleave_rope(x, x, x)

    assert rules_met(turn, 64) == {} and rules_met(turn, 32) == {"documented-size": 1}


def test_a_seed_that_the_card_replaces_is_kept_and_noted():
    def drop(seed):
        return torch_npu.npu_fusion_attention(*to_npu(qkv()), 4, "BNSD", keep_prob=0.5, seed=seed)[4]

    assert drop(7) == 7
    assert rules_met(drop, 0) == {} and rules_met(drop, 7) == {"fused-differs": 1}


def test_a_second_table_of_angles_is_noted(monkeypatch):
    def turn(table):
        query, key = randn(2, 2, 32, dtype=HALF).npu()
        torch_npu._npu_rotary_embedding(torch.arange(2).npu(), query, key, 32, table.npu(), True)

    monkeypatch.setattr(rotary_tables, "_first_table", {})
    first, second = randn(2, 4, 32, dtype=HALF)
    assert [rules_met(turn, table) for table in (first, first, second)] == [{}, {}, {"fused-differs": 1}]


@pytest.mark.parametrize("by_the_model", [False, True])
def test_gradients_that_a_fused_optimizer_would_lose_are_noted(by_the_model):
    model = torch.nn.Linear(2, 2).npu()
    optimizer = torch_npu.optim.NpuFusedAdam(model.parameters())

    def train():
        for _ in range(2):
            model(torch.ones(2, device="npu")).sum().backward()
            optimizer.step()
            optimizer.get_combined_grads()
            (model if by_the_model else optimizer).zero_grad()

    assert rules_met(train) == ({"fused-differs": 1} if by_the_model else {})
