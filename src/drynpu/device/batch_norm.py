"""The operators behind SyncBatchNorm, which have no CPU kernel. Half-precision input is accumulated in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.device.kernel_scope import one_kernel

_library = torch.library.Library("aten", "IMPL")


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


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _all_but_channels(input), correction=0)
    return mean, _inverse_std(variance, eps)


def _gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Pools the ranks' statistics, a row each, and updates the running ones."""
    mean, counts = _wide(mean), _wide(counts).reshape(-1, 1)
    total = counts.sum()
    variance = (_wide(invstd).pow(-2) - eps).masked_fill(invstd == 0, 0)
    pooled_mean = (mean * counts).sum(0) / total
    squares = ((variance + (mean - pooled_mean).square()) * counts).sum(0)
    for running, latest in ((running_mean, pooled_mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * _wide(running) + momentum * latest)
    return pooled_mean, _inverse_std(squares / total, eps)


def _gather_stats(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    count: int,
) -> tuple[Tensor, Tensor]:
    counts = _wide(mean).new_full((len(mean),), count)
    return _gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps, counts)


def _elemt(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    """`invstd` already holds `eps`."""
    scale = _wide(invstd) if weight is None else _wide(invstd) * weight
    output = (_wide(input) - _per_channel(mean, input)) * _per_channel(scale, input)
    return (output if bias is None else output + _per_channel(bias, input)).to(input.dtype)


def _elemt_out(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float, *, out: Tensor
) -> Tensor:
    return out.resize_(input.shape).copy_(_elemt(input, weight, bias, mean, invstd, eps))


def _backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    dims, gradient = _all_but_channels(input), _wide(grad_out)
    sum_dy = gradient.sum(dims)
    sum_dy_xmu = (gradient * (_wide(input) - _per_channel(mean, input))).sum(dims)
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(dtype) if weight_g else None,
        sum_dy.to(dtype, copy=True) if bias_g else None,
    )


def _backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total, invstd = count.sum(), _wide(invstd)
    centred = _wide(input) - _per_channel(mean, input)
    slope = _per_channel(sum_dy_xmu / total * invstd.square(), input)
    projected = _wide(grad_out) - _per_channel(sum_dy / total, input) - centred * slope
    return (projected * _per_channel(invstd if weight is None else invstd * weight, input)).to(input.dtype)


def register() -> None:
    for name, kernel in (
        ("batch_norm_stats", _stats),
        ("batch_norm_gather_stats", _gather_stats),
        ("batch_norm_gather_stats_with_counts", _gather_stats_with_counts),
        ("batch_norm_elemt", _elemt),
        ("batch_norm_elemt.out", _elemt_out),
        ("batch_norm_backward_reduce", _backward_reduce),
        ("batch_norm_backward_elemt", _backward_elemt),
    ):
        _library.impl(name, one_kernel(kernel), "PrivateUse1")
