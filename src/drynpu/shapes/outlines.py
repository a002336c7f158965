"""The results' shapes, where torch has no meta kernel, or one that describes another device's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drynpu.shapes.bridge import table

outline = table("PrivateUse2")


@outline("copy_")
def _copy(op: Any, self: Tensor, source: Tensor, *_: Any) -> Tensor:
    source.expand(self.shape)
    return self


def _statistics(input: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> list[Tensor]:
    """The CPU keeps them in the parameters' dtype."""
    dtype = next((parameter.dtype for parameter in parameters if parameter is not None), input.dtype)
    return [input.new_empty(shape, dtype=dtype) for _ in range(2)]


@outline("native_layer_norm")
def _layer_norm(
    op: Any, input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    output, mean, _ = op(input, shape, weight, bias, eps)
    return output, *_statistics(input, mean.shape, weight, bias)


@outline(
    "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit.no_stats", "_batch_norm_with_update"
)
def _batch_norm(op: Any, input: Tensor, *args: Any) -> Any:
    output, mean, _, *reserve = op(input, *args)
    is_training = all(value for value in args if isinstance(value, bool))
    parameters = [value for value in args if isinstance(value, Tensor)]
    return output, *_statistics(input, mean.shape if is_training else [0], *parameters), *reserve


@outline("_convolution")
def _convolution(op: Any, *args: Any) -> Tensor:
    """Older releases have a meta kernel only for the form without cuDNN's flags."""
    return torch.convolution(*args[:9])


@outline("_logcumsumexp")
def _like_self(op: Any, self: Tensor, *_: Any) -> Tensor:
    return self.new_empty(self.shape)


@outline(
    "_ctc_loss_backward", "_ctc_loss_backward.Tensor", "multi_margin_loss_backward", "multilabel_margin_loss_backward",
    "fractional_max_pool3d_backward",
)  # fmt: skip
def _like_the_input(op: Any, gradient: Tensor, input: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.shape)


@outline("_cummax_helper", "_cummin_helper")
def _into_arguments(*_: Any) -> None:
    pass
