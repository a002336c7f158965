"""The operators behind SyncBatchNorm, against the CPU's batch norm on the whole batch."""

import pytest
import torch

from helpers import assert_same

EPS = 1e-3


@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 4), (7, 3, 2, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_two_shares_give_the_whole_batchs_values_and_gradients(shape, dtype):
    whole, upstream = ((torch.randn(shape) * 2 + 5).to(dtype) for _ in range(2))
    leaves = [tensor.requires_grad_() for tensor in (whole.float().clone(), torch.randn(3), torch.randn(3))]
    running = [torch.zeros(3), torch.ones(3)]
    running_on_npu = [tensor.npu() for tensor in running]
    expected = torch.nn.functional.batch_norm(leaves[0], *running, *leaves[1:], True, 0.3, EPS)
    gradients = torch.autograd.grad(expected, leaves, upstream.float())

    x, dy, weight, bias = (tensor.detach().npu() for tensor in (whole, upstream, *leaves[1:]))
    shares = x.split([5, 2])
    means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(share, EPS) for share in shares), strict=True))
    counts = torch.tensor([share.numel() / 3 for share in shares]).npu()
    stats = torch.batch_norm_gather_stats_with_counts(x, means, invstds, *running_on_npu, 0.3, EPS, counts)
    *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(dy, x, *stats, weight, True, True, True)
    grad_input = torch.batch_norm_backward_elemt(dy, x, *stats, weight, *sums, counts.int())

    output = torch.batch_norm_elemt(x, weight, bias, *stats, EPS)
    assert_same(output, expected.detach().to(dtype))
    assert_same(torch.batch_norm_elemt(x, weight, bias, *stats, EPS, out=x.new_empty(0)), output.cpu())
    assert_same(torch.stack(running_on_npu), torch.stack(running))
    assert_same(grad_input, gradients[0].to(dtype))
    assert_same(torch.stack([grad_weight, grad_bias]), torch.stack(gradients[1:]), atol=1e-3, rtol=1e-4)


def test_equal_counts_and_no_running_statistics():
    x = torch.randn(2, 4, 3)
    means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(share, EPS) for share in x.npu()), strict=True))
    mean, invstd = torch.batch_norm_gather_stats(x[0].npu(), means, invstds, None, None, 0.1, EPS, 4)
    assert_same(mean, x.mean((0, 1)))
    assert_same(invstd, (x.var((0, 1), correction=0) + EPS).rsqrt())


def test_only_the_gradients_asked_for_are_returned():
    x = torch.randn(4, 3, device="npu")
    *unwanted, grad_bias = torch.batch_norm_backward_reduce(
        x, x, *torch.batch_norm_stats(x, EPS), None, False, False, True
    )
    assert unwanted == [None] * 3
    assert_same(grad_bias, x.cpu().sum(0))
