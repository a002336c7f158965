"""npu_fusion_attention against whole-matrix attention, with masks written out element by element."""

import gc
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from drynpu.ops.attention import core
from helpers import assert_same
from operator_cases import attention, to_double, to_npu

LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
CLOSE = {"atol": 3e-5, "rtol": 3e-5, "check_dtype": False}


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """So that short sequences cross every kind of block boundary."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(core, "_ROWS", 3)
        patch.setattr(core, "_BLOCK_SCORES", 100)
        yield


@pytest.fixture(scope="module")
def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


def hidden_by(mode, rows, keys, before=0, after=0, prefix=0):
    lag = keys - rows
    sees = {
        0: lambda i, j: i - before <= j <= i + after,
        2: lambda i, j: j <= i,
        3: lambda i, j: j <= i + lag,
        4: lambda i, j: i + lag - before <= j <= i + lag + after,
        6: lambda i, j: j <= i + lag or j < prefix,
    }[mode]
    return torch.tensor([[not sees(i, j) for j in range(keys)] for i in range(rows)], dtype=torch.bool).view(rows, keys)


def bits(count, keep_prob, seed, offset):
    packed = torch_npu._npu_dropout_gen_mask(torch.ones(1).npu(), [count], 1 - keep_prob, seed, offset).cpu()
    return torch.stack([packed // 2**place % 2 for place in range(8)], 1).flatten()[:count].double() / keep_prob


def assert_same_with_gradients(fused, naive, inputs):
    on_npu, on_host = ([x.requires_grad_() for x in convert(inputs)] for convert in (to_npu, to_double))
    result = fused(*on_npu)
    expected, grad = naive(*on_host), torch.randn(result.shape)
    assert_same(result.detach(), expected.detach(), **CLOSE)
    wanted = torch.autograd.grad(expected, on_host, grad.double(), materialize_grads=True)
    for pair in zip(torch.autograd.grad(result, on_npu, grad.npu()), wanted, strict=True):
        assert_same(*pair, **CLOSE)


@settings(max_examples=150)
@given(st.data())
def test_batched(triangle, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    layout, mode, keep_prob = pick(*LAYOUTS), pick(*range(7)), pick(1, 1, 0.7)
    batch, (heads, kv_heads), rows, keys = pick(1, 3), pick((4, 4), (4, 2), (3, 1)), pick(1, 4, 8), pick(1, 5, 8)
    before, after, prefix = pick(-1, 0, 2, 99), pick(-1, 0, 2, 99), [pick(0, 2, 5) for _ in range(batch)]
    if mode in (0, 1, 5):
        shapes = [(batch, heads), (batch, 1), (1, 1), ()][: 2 if mode == 5 else 4]
        mask = torch.rand(*pick(*shapes), rows, keys) < 0.3
        hidden, mask = mask | hidden_by(0, rows, keys, before, after) if mode == 0 else mask, mask.npu()
        mask = mask.to(pick(torch.bool, torch.uint8))
    else:
        hidden = torch.stack([hidden_by(mode, rows, keys, before, after, own) for own in prefix])[:, None]
        mask = torch.cat([triangle, triangle[:1024]]) if mode == 6 else triangle
    inputs = {
        "query": torch.randn(batch, heads, rows, 4),
        "key": torch.randn(batch, kv_heads, keys, 4),
        "value": torch.randn(batch, kv_heads, keys, pick(4, 2)),
        **pick({}, {"sink": torch.randn(heads)}),
    }
    if shape := pick(None, (batch, heads, rows), (batch, heads, 1), (1, heads, rows)):
        inputs["pse"] = torch.randn(*shape, keys)
    state = []

    def fused(*tensors):
        out, *rest = torch_npu.npu_fusion_attention(
            *map(LAYOUTS[layout], tensors[:3]),
            *(heads, layout.lower()),
            **dict(zip(list(inputs)[3:], tensors[3:], strict=True)),
            **{"atten_mask": mask, "scale": 0.4, "keep_prob": keep_prob, "sparse_mode": mode, "prefix": prefix},
            **{"pre_tockens": before, "next_tockens": after},
        )
        state.extend(rest)
        return out

    def naive(*tensors):
        named, (peak, total, _, seed, offset, count) = dict(zip(inputs, tensors, strict=True)), state
        kept = bits(count, keep_prob, seed, offset).view(batch, heads, rows, keys)
        out, *wanted = attention(*tensors[:3], 0.4, hidden, named.get("pse", 0) * 0.4, kept, named.get("sink"))
        seeing = ~hidden.all(-1).expand(batch, heads, rows)
        for found, statistic in zip((peak, total), wanted, strict=True):
            assert_same(found[seeing], statistic.detach()[seeing].expand(-1, 8), **CLOSE)
        return LAYOUTS[layout](out)

    assert_same_with_gradients(fused, naive, list(inputs.values()))


@pytest.mark.parametrize("v3", [False, True])
@pytest.mark.parametrize("keep_prob", [1, 0.6])
@pytest.mark.parametrize("mode", [0, 2, 3, 4, 6, 7, 8])
def test_packed(triangle, mode, keep_prob, v3):
    rows, keys, prefix = [4, 0, 7, 2], [6, 0, 5, 7], [3, 0, 1, 6, 0]
    full = torch.rand(7, 7) < 0.2
    mask = {0: full.npu(), 6: torch.cat([triangle, triangle[:1024]])}.get(mode, triangle)
    ends = [[*itertools.accumulate(lengths), 0] for lengths in (rows, keys)]
    torch.npu.manual_seed(5)

    def fused(*inputs):
        operator = torch_npu.npu_fusion_attention_v3 if v3 else torch_npu.npu_fusion_attention
        lengths = dict(zip(("actual_seq_qlen", "actual_seq_kvlen"), torch.tensor(ends) if v3 else ends, strict=True))
        options = {"sparse_mode": mode, "pre_tockens": 3, "next_tockens": 1, "prefix": prefix, "keep_prob": keep_prob}
        return operator(*inputs, 4, "TND", atten_mask=mask, **lengths, **options)[0]

    def naive(query, key, value):
        sizes = [4 * a * b for a, b in zip(rows, keys, strict=True)]
        kept, results = bits(sum(sizes), keep_prob, 5, 0).split(sizes), []
        for index in (0, 2, 3):
            own = {7: 4 if index == 3 else 3, 8: 4 if index == 0 else 2}.get(mode, mode)
            hidden = hidden_by(own, rows[index], keys[index], 3, 1, prefix[index])
            hidden |= full[: rows[index], : keys[index]] & (mode == 0)
            parts = query[:13].split(rows)[index], key.split(keys)[index], value.split(keys)[index]
            out = attention(
                *(x.transpose(0, 1)[None] for x in parts), 1, hidden, 0, kept[index].view(4, rows[index], -1)
            )
            results.append(out[0][0].transpose(0, 1))
        return torch.cat([*results, query[13:] * 0])

    assert_same_with_gradients(fused, naive, [torch.randn(15, 4, 4), *torch.randn(2, 18, 2, 4)])


def test_packed_statistics_are_stored_head_by_head_unless_asked():
    inputs, lengths = torch.randn(3, 5, 2, 4).npu(), {"actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}
    default = torch_npu.npu_fusion_attention(*inputs, 2, "TND", **lengths)[1]
    by_token = torch_npu.npu_fusion_attention(*inputs, 2, "TND", **lengths, softmax_layout="TND")[1].cpu()
    assert_same(default.flatten(), torch.cat([part.transpose(0, 1).flatten() for part in by_token.split([2, 3])]))


def test_without_a_mask_the_mode_does_nothing():
    inputs = torch.randn(3, 1, 2, 5, 4)
    out = torch_npu.npu_fusion_attention(*inputs.npu(), 2, "BNSD", sparse_mode=3, next_tockens=0)[0]
    assert_same(out, attention(*inputs, 1)[0])


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
def test_compressed_alibi(triangle, layout, monkeypatch):
    monkeypatch.setattr(core, "_ROWS", 128)
    positions, inputs = torch.arange(1030.0), torch.randn(3, 1, 2, 1030, 4)
    bias = (positions - positions[:, None]) * torch.tensor([0.01, 0.2])[None, :, None, None]
    arranged = inputs[:, 0].transpose(1, 2) if layout == "TND" else inputs
    options = {"sparse_mode": 2, "actual_seq_qlen": [1030], "actual_seq_kvlen": [1030], "atten_mask": triangle}
    out = torch_npu.npu_fusion_attention(*arranged.npu(), 2, layout, bias[:, :, -1024:].npu(), **options)[0]
    expected = attention(*inputs, 1, triangle[:1030, :1030].cpu(), bias)[0]
    assert_same(out, expected[0].transpose(0, 1) if layout == "TND" else expected, **CLOSE)


def test_a_split_backward_with_whole_statistics_adds_up():
    """As in ring attention."""
    query, key, value, grad = torch.randn(4, 1, 2, 6, 4).npu()
    out, peak, total, *_ = torch_npu.npu_fusion_attention(query, key, value, 2, "BNSD")

    def gradients(keys):
        options = {"softmax_max": peak, "softmax_sum": total, "attention_in": out}
        return torch_npu.npu_fusion_attention_grad(
            query, key[:, :, keys], value[:, :, keys], grad, 2, "BNSD", **options
        )

    whole, first, second = gradients(slice(6)), gradients(slice(2)), gradients(slice(2, 6))
    assert_same(first[0] + second[0], whole[0].cpu())
    assert_same(torch.cat([first[1], second[1]], 2), whole[1].cpu())


def test_dropout_follows_the_cards_generator():
    inputs, host_state = torch.randn(3, 1, 2, 6, 4).npu(), torch.get_rng_state()

    def attend(**options):
        return torch_npu.npu_fusion_attention(*inputs, 2, "BNSD", keep_prob=0.9, **options)

    torch.npu.manual_seed(2**64 - 1)
    first, second = attend(), attend()
    assert (first[4:], second[4:]) == ((-1, 0, 72), (-1, 12, 72)) and not torch.equal(first[0], second[0])
    mask = torch_npu._npu_dropout_gen_mask(inputs, [1, 2, 6, 6], 0.1, -1, 12)
    for options in ({"seed": -1, "offset": 12}, {"dropout_mask": mask}):
        assert_same(attend(**options)[0], second[0].cpu())
    assert torch.npu.default_generators[0].get_offset() == 24 and torch.equal(host_state, torch.get_rng_state())
    assert bits(300_000, 0.9, 1, 0).mean() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", ["BSH", "TND"])
def test_compiled_dropout_is_eager_dropout(layout, backend):
    inputs = [torch.randn(6, 2, 4).npu().requires_grad_() for _ in range(3)]

    def loss(*inputs):
        options = {"keep_prob": 0.5, "actual_seq_qlen": [2, 6], "actual_seq_kvlen": [2, 6]}
        first, second = (torch_npu.npu_fusion_attention(*inputs, 2, layout, **options)[0] for _ in range(2))
        return (first * second).sum()

    results = []
    for function in (loss, torch.compile(loss, backend=backend, fullgraph=True)):
        torch.npu.manual_seed(3)
        results.append([torch.autograd.grad(function(*inputs), inputs) for _ in range(2)])
    torch.testing.assert_close(*results)


def test_a_traced_seed_cannot_be_used_for_a_backward():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def forward(x):
        return torch_npu.npu_fusion_attention(x, x, x, 2, "BSH", keep_prob=0.5)

    x = torch.randn(1, 3, 8).npu()
    out, peak, total, _, seed, offset, _ = forward(x)
    options = {"softmax_max": peak, "softmax_sum": total, "attention_in": out, "seed": seed, "offset": offset}
    with pytest.raises(RuntimeError, match="use npu_fusion_attention_v3"):
        torch_npu.npu_fusion_attention_grad(x, x, x, x, 2, "BSH", keep_prob=0.5, **options)


def test_memory_is_linear_in_the_length(triangle, monkeypatch):
    monkeypatch.setattr(core, "_ROWS", 128)

    def peak(length):
        x = torch.randn(1, length, 8).npu().requires_grad_()
        gc.collect()  # or an earlier test's garbage may be freed in the middle
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        torch_npu.npu_fusion_attention(x, x, x, 1, "BSH", atten_mask=triangle, sparse_mode=3)[0].sum().backward()
        return torch.npu.max_memory_allocated() - before

    assert 0 < peak(5000) < 15 * peak(500)  # the whole score matrix would grow a hundredfold
