"""Invariance, and accuracy against float64, over shapes, strides, dtypes, positions and threads."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from helpers import dry_run
from torch_npu.npu.npugraph_ex import scope

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ACCURACY = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
ACTIVATIONS = ["silu", "gelu", "elu", "mish", "softplus", "logsigmoid", "hardswish", "leaky_relu"]


def attend(x, w, **options):
    return F.scaled_dot_product_attention(x, x.flip(2), x * 0.5, **options)


# Each takes samples [batch, 4, rows, width], and a function that makes its weights.
OPERATORS = {
    "linear": lambda x, w: F.linear(x, w(37, x.size(-1)), w(37)),
    "linear on a slice": lambda x, w: F.linear(x[:, 0, -1:], w(48, x.size(-1)), w(48)),
    "mm": lambda x, w: x[:, 0, 0] @ w(x.size(-1), 70),
    "addmm": lambda x, w: torch.addmm(w(33), x[:, 0, 0], w(x.size(-1), 33), beta=0.3, alpha=1.7),
    "mv": lambda x, w: x[:, 0, 0] @ w(x.size(-1)),
    "dot": lambda x, w: torch.stack([row @ w(x.size(-1)) for row in x[:, 0, 0]]),
    "bmm": lambda x, w: x @ x.mT,
    "einsum": lambda x, w: torch.einsum("bhrw,hw->br", x, w(4, x.size(-1))),
    "sum": lambda x, w: x.sum((1, 2, 3)),
    "sum over a middle dimension": lambda x, w: x.sum(2),
    "mean": lambda x, w: x.mean(-1, keepdim=True),
    "var_mean": lambda x, w: torch.stack(torch.var_mean(x, (1, 3)), 1),
    "std": lambda x, w: x.std(1),
    "norm": lambda x, w: x.flatten(1).norm(dim=1) + x.flatten(1).norm(3, dim=1),
    "prod": lambda x, w: (1 + x / 16).prod(1),
    "logsumexp": lambda x, w: x.logsumexp(2),
    "cumsum": lambda x, w: x.cumsum(1),
    "softmax": lambda x, w: x.softmax(-1),
    "softmax over a middle dimension": lambda x, w: x.softmax(1),
    "log_softmax": lambda x, w: x.log_softmax(2),
    "layer_norm": lambda x, w: F.layer_norm(x, x.shape[1:], w(*x.shape[1:]), eps=0.1),
    "rms_norm": lambda x, w: F.rms_norm(x, x.shape[-1:], w(x.size(-1)), eps=0.1),
    "group_norm": lambda x, w: F.group_norm(x, 2, w(4), w(4), eps=0.1),
    "batch_norm": lambda x, w: F.batch_norm(x, w(4), w(4).abs() + 1, w(4), w(4)),
    "glu": lambda x, w: F.glu(x, 1),
    "arithmetic": lambda x, w: (x * 0.3 + w(x.size(-1))) / (x[..., :1].abs() + 1) - x / 7,
    "scaled sum": lambda x, w: torch.add(x, w(x.size(-1)), alpha=0.3),
    "powers": lambda x, w: x**3 + (x * x + 1).rsqrt() + x.abs() ** 1.7,
    "in place": lambda x, w: F.silu(x.clone(), inplace=True).sigmoid_(),
    "out": lambda x, w: torch.sum(torch.tanh(x, out=x.new_empty(0)), 1, out=x.new_empty(0)),
    "tanh gelu": lambda x, w: F.gelu(x, approximate="tanh"),
    **{name: lambda x, w, name=name: getattr(F, name)(x) for name in ACTIVATIONS},
    **{name: lambda x, w, name=name: getattr(torch, name)(x) for name in ("sigmoid", "tanh", "exp", "erf", "sin")},
    "attention": attend,
    "causal attention": lambda x, w: attend(x, w, is_causal=True),
    "masked attention": lambda x, w: attend(x, w, attn_mask=w(x.size(2), x.size(2)), scale=0.2),
    "grouped attention": lambda x, w: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
    "conv1d": lambda x, w: F.conv1d(x[:, :, 0], w(6, 2, 3), w(6), stride=2, padding=2, dilation=2, groups=2),
    "conv2d": lambda x, w: F.conv2d(x, w(5, 4, 3, 2), w(5), padding=1),
    "conv3d": lambda x, w: F.conv3d(x[:, None], w(2, 1, 2, 1, 1)),
    "conv_transpose2d": lambda x, w: F.conv_transpose2d(x, w(4, 3, 3, 3), w(6), 2, (1, 0), (1, 0), 2, (1, 2)),
    "pooling": lambda x, w: F.adaptive_avg_pool2d(x, 1) + F.adaptive_avg_pool2d(x, 2),
}
cases = st.fixed_dictionaries(
    {
        "shape": st.tuples(
            st.integers(2, 9), st.just(4), st.sampled_from([1, 3, 50]), st.sampled_from([1, 7, 64, 301])
        ),
        "order": st.permutations(range(4)),
        "dtype": st.sampled_from(DTYPES),
        "position": st.integers(0, 8),
        "threads": st.tuples(st.integers(1, 3), st.integers(1, 3)),
    }
)


def weights(dtype, device, stored_as):
    def make(*shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))) / shape[-1] ** 0.5
        return values.to(stored_as).to(device, dtype)

    return make


def alone_and_batched(operator, shape, order, dtype, position, threads):
    """One sample's result computed both ways, and in float64."""
    values = torch.randn([shape[dim] for dim in order], generator=torch.Generator().manual_seed(sum(shape)))
    batch = values.to(dtype).npu().permute([order.index(dim) for dim in range(4)])
    if "attention" in operator:  # torch chooses another kernel for these
        batch = batch.transpose(1, 2).contiguous().transpose(1, 2).contiguous()
    position %= len(batch)
    sample, on_npu = batch[position : position + 1], weights(dtype, "npu", dtype)
    torch.set_num_threads(threads[0])
    alone = OPERATORS[operator](sample.clone(memory_format=torch.contiguous_format), on_npu)[0]
    torch.set_num_threads(threads[1])
    batched = OPERATORS[operator](batch, on_npu)[position]
    assert alone.is_npu and batched.is_npu
    return alone, batched, OPERATORS[operator](sample.cpu().double(), weights(torch.float64, "cpu", dtype))[0]


@pytest.mark.usefixtures("every_dtype")
@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(case=cases)
def test_level_3_is_invariant_and_accurate(operator, case):
    with scope.deterministic(3), warnings.catch_warnings():
        warnings.filterwarnings("error", "drynpu")
        alone, batched, exact = alone_and_batched(operator, **case)
    assert torch.equal(alone, batched)
    assert (alone.cpu() - exact).abs().max() <= ACCURACY[case["dtype"]] * max(exact.abs().max(), 1)


def test_the_same_check_finds_differences_at_level_0():
    case = {"shape": (9, 4, 50, 301), "order": [0, 3, 2, 1], "dtype": torch.float32, "position": 8, "threads": (1, 3)}
    differing = [name for name in OPERATORS if not torch.equal(*alone_and_batched(name, **case)[:2])]
    assert len(differing) >= 3


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1, 40),
    st.sampled_from([1, 8, 64, 257, 520]),
    st.integers(1, 300),
    st.booleans(),
    st.sampled_from(DTYPES),
)
def test_level_2_gives_a_row_the_same_bits_wherever_it_stands(rows, depth, columns, transposed, dtype):
    left, right = torch.randn(rows, depth).to(dtype).npu(), torch.randn(depth, columns).to(dtype).npu()
    other_layout = right.t().contiguous().t() if transposed else right
    order = torch.randperm(rows)
    with scope.deterministic(2):
        product = left @ right
        assert product.is_npu and torch.equal(left[order] @ other_layout, product[order])
        assert torch.equal(left[-2:] @ other_layout, product[-2:])
    torch.testing.assert_close(product.cpu().double(), left.cpu().double() @ right.cpu().double(), rtol=1e-2, atol=1e-3)


def test_attention_ignores_padding_and_decoding(level):
    level(3)
    query, key, value = torch.randn(3, 1, 2, 70, 16).npu()
    whole = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    key, value = (F.pad(tensor, (0, 0, 5, 3), value=9.0) for tensor in (key, value))
    real = F.pad(torch.ones(1, 70), (5, 3)).bool().npu()
    assert torch.equal(F.scaled_dot_product_attention(query[:, :, -1:], key, value, real), whole[:, :, -1:])
    assert not F.scaled_dot_product_attention(query, key, value, real & False).any()


def test_gradients_at_level_3_match_level_0():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True).npu()
    inputs, gradients = torch.randn(3, 60, 16).npu(), []
    for number in (0, 3):
        with scope.deterministic(number), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            gradients.append(torch.autograd.grad(layer(inputs).sin().sum(), list(layer.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_an_unpromised_operator_is_named_once():
    program = """
        import torch, warnings
        torch.npu.set_deterministic_level(3)
        warnings.simplefilter("always")
        x = torch.eye(3).npu()
        for _ in range(2):
            torch.fft.rfft(x), x @ x, x.sort(), x.relu()
    """
    said = [line for line in dry_run(program).stderr.splitlines() if "cannot keep its promise" in line]
    assert len(said) == 1 and "aten::_fft_r2c" in said[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.dropout(x),
        lambda x: torch.randn_like(x),
        lambda x: torch.normal(x, 1.0),
        lambda x: x.sum(-1, dtype=torch.float64),
        lambda x: x.to_sparse().sin(),
        lambda x: F.interpolate(x.half(), 5, mode="linear"),
    ],
)
def test_each_listener_hears_of_an_unpromised_call(call):
    for _ in range(2):
        with scope.deterministic(3), pytest.warns(UserWarning, match="cannot keep its promise"):
            assert call(torch.randn(2, 3, 4, device="npu")).is_npu


@pytest.mark.filterwarnings("error:drynpu")
def test_factories_neither_warn_nor_depend_on_the_threads():
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        with scope.deterministic(3):
            torch.nn.Linear(2, 2, device="npu"), torch.randn(2, device="npu"), torch.normal(0, 1, (2,), device="npu")
            results.append([torch.arange(0, 9000, 0.07, device="npu"), torch.linspace(0, 1, 99_999, device="npu")])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[0][0].is_npu


@pytest.mark.slow
def test_the_portable_path_gives_the_same_bits():
    program = """
        import hashlib, torch, torch.nn.functional as F
        from drynpu.determinism.native import instruction_set
        torch.npu.set_deterministic_level(3)
        digest = hashlib.sha256()
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            torch.manual_seed(0)
            x = (torch.randint(-999, 999, (2, 3, 53, 264)) / 512).to("npu", dtype)
            for result in (x @ x.mT, x[0, 0, :1] @ x[0, 1].T, x[0, 0, :3, :53] @ x[1, 1], x.sum(2), x.var(3),
                           F.scaled_dot_product_attention(x, x.flip(1), x, scale=0.01), F.conv2d(x, x[..., :3, :3])):
                digest.update(result.cpu().contiguous().view(torch.uint8).numpy())
        print(instruction_set(), digest.hexdigest())
    """
    best, portable = (dry_run(program, env=env).stdout.split() for env in ({}, {"ATEN_CPU_CAPABILITY": "default"}))
    assert portable == ["portable", best[1]]
