"""The operators behind SyncBatchNorm, which have no CPU kernel. Half-precision input is accumulated in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import Call
from drynpu.ops.registry import operator


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(tensor: Tensor) -> list[int]:
    if tensor.ndim < 2:
        raise RuntimeError(f"batch norm expects at least 2 dimensions, batch and channels, but got {tensor.ndim}")
    return [0, *range(2, tensor.ndim)]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(like.size(1), *[1] * (like.ndim - 2))


def _inverse_std(variance: Tensor, eps: float) -> Tensor:
    padded = variance + eps
    return padded.rsqrt().masked_fill(padded == 0, 0)


@operator("batch_norm_stats", None)
def stats(call: Call) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(call.input), _all_but_channels(call.input), correction=0)
    return mean, _inverse_std(variance, call.eps)


@operator("batch_norm_gather_stats", None)
@operator("batch_norm_gather_stats_with_counts", None)
def gather_stats(call: Call) -> tuple[Tensor, Tensor]:
    """Pools the ranks' statistics, a row each, and updates the running ones."""
    mean = _wide(call.mean)
    counts = _wide(call.counts).reshape(-1, 1) if call.given("counts") else mean.new_full((len(mean), 1), call.count)
    total = counts.sum()
    variance = (_wide(call.invstd).pow(-2) - call.eps).masked_fill(call.invstd == 0, 0)
    pooled_mean = (mean * counts).sum(0) / total
    squares = ((variance + (mean - pooled_mean).square()) * counts).sum(0)
    for running, latest in ((call.running_mean, pooled_mean), (call.running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - call.momentum) * _wide(running) + call.momentum * latest)
    return pooled_mean, _inverse_std(squares / total, call.eps)


@operator("batch_norm_elemt", None)
@operator("batch_norm_elemt.out", None)
def elemt(call: Call) -> object:
    """`invstd` already holds `eps`."""
    input, scale = call.input, _wide(call.invstd) if call.weight is None else _wide(call.invstd) * call.weight
    output = (_wide(input) - _per_channel(call.mean, input)) * _per_channel(scale, input)
    output = (output if call.bias is None else output + _per_channel(call.bias, input)).to(input.dtype)
    return call.out.resize_(input.shape).copy_(output) if call.given("out") else output


@operator("batch_norm_backward_reduce", None)
def backward_reduce(call: Call) -> tuple[Tensor | None, ...]:
    dims, gradient = _all_but_channels(call.input), _wide(call.grad_out)
    sum_dy = gradient.sum(dims)
    sum_dy_xmu = (gradient * (_wide(call.input) - _per_channel(call.mean, call.input))).sum(dims)
    dtype = sum_dy.dtype if call.weight is None else call.weight.dtype
    return (
        sum_dy if call.input_g else None,
        sum_dy_xmu if call.input_g else None,
        (sum_dy_xmu * call.invstd).to(dtype) if call.weight_g else None,
        sum_dy.to(dtype, copy=True) if call.bias_g else None,
    )


@operator("batch_norm_backward_elemt", None)
def backward_elemt(call: Call) -> Tensor:
    input, total, invstd = call.input, call.count.sum(), _wide(call.invstd)
    centred = _wide(input) - _per_channel(call.mean, input)
    slope = _per_channel(call.sum_dy_xmu / total * invstd.square(), input)
    projected = _wide(call.grad_out) - _per_channel(call.sum_dy / total, input) - centred * slope
    return (projected * _per_channel(invstd if call.weight is None else invstd * call.weight, input)).to(input.dtype)
