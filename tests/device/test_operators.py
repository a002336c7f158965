import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import assert_same


def test_views_share_memory_and_cpu_copies_do_not():
    base = torch.arange(12.0).npu()
    view, host = base.view(3, 4).t()[1:], base.cpu()
    view.mul_(2)
    assert view.untyped_storage().data_ptr() == base.data_ptr()
    assert_same(base, torch.tensor([0.0, 2, 4, 6, 4, 10, 12, 14, 8, 18, 20, 22]))
    assert torch.equal(host, torch.arange(12.0))


@given(st.permutations(range(3)), st.integers(1, 3), st.integers(0, 2), st.sampled_from([torch.float32, torch.int16]))
def test_in_place_on_any_view_matches_the_cpu(order, step, start, dtype):
    def work(base):
        view = base.permute(order)[start:, ::step]
        view.add_(view.sum(0).to(dtype)).clamp_(max=150)
        return base

    values = torch.arange(60).view(3, 4, 5).to(dtype)
    assert_same(work(values.npu()), work(values))


def test_out_is_resized_and_its_views_follow():
    out = torch.empty(0, device="npu")
    storage = out.untyped_storage()
    assert torch.add(torch.ones(1000).npu(), 1, out=out) is out
    assert_same(out, torch.full((1000,), 2.0))
    assert (storage.nbytes(), storage.data_ptr(), storage.device.type) == (4000, out.data_ptr(), "npu")


def test_overlapping_arguments_are_refused_as_on_the_cpu():
    values = torch.arange(8.0).npu()
    with pytest.raises(RuntimeError, match="single memory location"):
        values[1:].add_(values[:-1])


def test_conjugate_and_negative_views():
    values = torch.randn(3, 3, dtype=torch.complex64)
    assert_same(values.npu().conj() * values.npu(), values.conj() * values)
    assert_same(values.npu().conj().imag, values.conj().imag)
    assert_same(values.conj().npu(), values.conj())


def test_inference_mode_leaves_no_trace():
    with torch.inference_mode():
        inside = torch.ones(2).npu() + 1
    outside = torch.ones(2).npu().add_(inside)
    assert (inside.is_inference(), outside.is_inference(), outside._version) == (True, False, 1)
    assert_same(outside, torch.full((2,), 3.0))


@pytest.mark.parametrize("style", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
def test_optimizers(optimizer_type, style):
    def train(model, device):
        momentum = {"momentum": 0.5} if optimizer_type is torch.optim.SGD else {}  # the card's fused one needs it
        optimizer = optimizer_type(model.to(device).parameters(), lr=0.1, **style, **momentum)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2, 4, device=device)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model[0].weight

    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(40)])
    assert_same(train(copy.deepcopy(model), "npu"), train(model, "cpu"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 2, 2), nn.MaxPool1d(2)),
        lambda: nn.LSTM(6, 4, 2, bidirectional=True),
        lambda: nn.LSTM(6, 4, proj_size=2, bias=False),
        lambda: nn.GRU(6, 4, 2),
        lambda: nn.RNN(6, 4),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0),
    ],
)
def test_modules_forward_and_backward(make):
    def run(module, inputs):
        output = module(inputs)
        output = output[0] if isinstance(output, tuple) else output
        output.square().sum().backward()
        return [output, *(parameter.grad for parameter in module.parameters()), *module.buffers()]

    module, inputs = make(), torch.randn(3, 5, 6)
    for actual, expected in zip(run(copy.deepcopy(module).npu(), inputs.npu()), run(module, inputs), strict=True):
        assert_same(actual, expected, rtol=1e-4, atol=1e-4)


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LazyLinear(3))
    weight = model[1].weight = model[0].weight
    assert model.npu()(torch.ones(2).npu()).is_npu
    assert model[0].weight is weight and model[1].weight is weight and weight.is_npu
    weight.data = weight.data.cpu()
    assert (weight + torch.ones(2)).is_cpu


def test_encoder_in_eval_mode_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    inputs, padding = torch.randn(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    expected = encoder(inputs, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = encoder.npu()(inputs.npu(), src_key_padding_mask=padding.npu())
    assert_same(actual[~padding], expected[~padding])


def test_attention_takes_the_flash_kernel():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.name())
            return func(*args, **(kwargs or {}))

    names, query = [], torch.randn(2, 2, 16, 8)
    with Calls():
        output = F.scaled_dot_product_attention(*[query.npu()] * 3, is_causal=True)
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in names
    assert_same(output, F.scaled_dot_product_attention(query, query, query, is_causal=True), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(64, 96), (96, 64)]),
        (torch.addmm, [(64,), (64, 96), (96, 64)]),
        (torch.bmm, [(2, 64, 96), (2, 96, 64)]),
        (F.conv2d, [(2, 8, 16, 16), (16, 8, 3, 3), (16,)]),
        (F.scaled_dot_product_attention, [(2, 2, 64, 32)] * 3),
    ],
)
def test_half_precision_matrix_work_is_accurate(function, shapes, dtype):
    inputs = [(torch.randn(shape) / 4).to(dtype) for shape in shapes]
    on_npu, exact = [x.npu().requires_grad_() for x in inputs], [x.double().requires_grad_() for x in inputs]
    outputs = function(*on_npu), function(*exact)
    for output in outputs:
        output.sum().backward()
    for actual, expected in [outputs, *((a.grad, b.grad) for a, b in zip(on_npu, exact, strict=True))]:
        assert_same(actual, expected.to(dtype), rtol=0.02, atol=0.02)


def test_half_precision_products_with_out():
    left, out = torch.randn(96, 96).bfloat16().npu(), torch.empty(0, dtype=torch.bfloat16, device="npu")
    assert torch.mm(left, left, out=out) is out
    assert_same(out, (left @ left).cpu())


def test_mixed_dtypes_are_refused_at_any_size():
    with pytest.raises(RuntimeError, match="dtype"):
        torch.ones(128, 128, dtype=torch.bfloat16).npu() @ torch.ones(128, 128).npu()


def test_sparse_gradients():
    def train(embedding, device):
        optimizer = torch.optim.SparseAdam(embedding.to(device).parameters())
        for _ in range(2):
            embedding(torch.tensor([1, 1, 3], device=device)).square().sum().backward()
            optimizer.step()
        return embedding.weight

    embedding = nn.Embedding(5, 3, sparse=True)
    assert_same(train(copy.deepcopy(embedding), "npu"), train(embedding, "cpu"))


def test_a_librarys_cpu_operator_runs_and_may_keep_its_argument():
    kept = []

    @torch.library.custom_op("drynpu_tests::keep", mutates_args=(), device_types="cpu")
    def keep(values: torch.Tensor) -> torch.Tensor:
        kept.append(values)
        return values * 2

    assert_same(keep(torch.arange(1000.0).npu()), torch.arange(1000.0) * 2)
    assert_same(torch.zeros(1000).npu() + 7, torch.full((1000,), 7.0))
    assert torch.equal(kept[0], torch.arange(1000.0))


def test_threads_share_tensors():
    shared = torch.randn(32, 32).npu().requires_grad_()
    expected = (shared @ shared).tanh().detach().cpu()

    def work(_):
        for _ in range(300):
            result = (shared @ shared).tanh()
            (gradient,) = torch.autograd.grad(result.sum(), shared)
            assert shared.is_npu and gradient.is_npu
            assert_same(result.detach(), expected)
            torch.rand(8, device="npu")

    offset = torch.npu.default_generators[0].get_offset()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert torch.npu.default_generators[0].get_offset() == offset + 6 * 300 * 4
