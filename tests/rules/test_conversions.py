"""What the card accepts and the CPU's kernels refuse."""

import pytest
import torch
import torch.nn.functional as F

from helpers import assert_same


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.pdist(x[0, 0].detach()) * x[0, 0, 0, 0] ** 0,  # its gradient has no kernel on the card
        lambda x: torch.cdist(x[0], x[1], p=1),
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.interpolate(x, size=3, mode="bilinear", antialias=True),
        lambda x: F.binary_cross_entropy_with_logits(x[0], x[1], reduction="none"),
    ],
)
def test_half_precision_is_computed_in_float32(call, dtype):
    values = torch.rand(2, 4, 6, 6).to(dtype)
    on_npu, wide = values.npu().requires_grad_(), values.float().requires_grad_()
    actual, expected = call(on_npu), call(wide)
    actual.sum().backward(), expected.sum().backward()
    assert_same(actual, expected.to(dtype))
    assert_same(on_npu.grad, wide.grad.to(dtype), rtol=0.03, atol=0.03)


def test_in_place_and_out_forms():
    values, out = torch.tensor([-2.0, 1]).half().npu(), torch.empty(0).half().npu()
    assert torch._add_relu(values, values, out=out) is out and torch._add_relu_(values, values) is values
    for result in (out, values):
        assert_same(result, torch.tensor([0.0, 2]).half())


@pytest.mark.parametrize("shape", [(5,), (5, 2, 2)])
def test_int32_targets(shape):
    logits, target = torch.randn(5, 3, *shape[1:]), torch.randint(3, shape)
    on_npu, on_cpu = logits.npu().requires_grad_(), logits.requires_grad_()
    actual, expected = F.cross_entropy(on_npu, target.int().npu()), F.cross_entropy(on_cpu, target)
    actual.backward(), expected.backward()
    assert_same(actual, expected)
    assert_same(on_npu.grad, on_cpu.grad)


@pytest.mark.parametrize("softmax", [torch._softmax, torch._log_softmax])
def test_softmax_from_half_to_float(softmax):
    values = torch.randn(3, 5).half()
    on_npu, wide = values.npu().requires_grad_(), values.float().requires_grad_()
    actual, expected = softmax(on_npu, 1, True), softmax(wide, 1, False)
    actual[0, 0].backward(), expected[0, 0].backward()
    assert_same(actual, expected)
    assert_same(on_npu.grad, wide.grad.half())


def test_int32_classes():
    assert_same(F.one_hot(torch.tensor([1, 0]).int().npu()), torch.tensor([[0, 1], [1, 0]]).int())


INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_histogram_of_integers(dtype):
    experts, out = torch.tensor([0, 3, 3, 1, 3, 9], dtype=dtype).npu(), torch.empty(0, dtype=dtype).npu()
    assert torch.histc(experts, 4, 0, 3, out=out) is out
    for counts in (out, torch.histc(experts, 4, 0, 3)):
        assert_same(counts, torch.tensor([1, 1, 0, 3], dtype=dtype))


def test_a_histogram_tells_large_integers_apart():
    assert_same(torch.histc(torch.tensor([0, 1, 1]).npu() + 2**30, 2), torch.tensor([1, 2]))


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.float16, torch.float32])
def test_unpooling_keeps_the_dtype(dtype):
    values, places = torch.tensor([[[5, 7]]], dtype=dtype).npu(), torch.tensor([[[1, 2]]]).npu()
    assert_same(F.max_unpool1d(values, places, 2), torch.tensor([[[0, 5, 7, 0]]], dtype=dtype))


def test_abs_of_bools():
    flags = torch.tensor([True, False])
    assert_same(flags.npu().abs(), flags)
    assert_same(flags.npu().abs_(), flags)


def test_a_host_tensor_can_be_written_through_indices_on_the_card():
    places = torch.tensor([1, 1]).npu()
    assert places.is_npu and torch.zeros(2).index_put((places,), torch.ones(2), accumulate=True).tolist() == [0, 2]


def test_an_operator_left_to_the_host_fails_as_the_host_does():
    with pytest.raises(RuntimeError, match="Half"):
        torch.linalg.cholesky(torch.eye(2).half().npu())
