"""Calls that the card answers differently, or through the host, without a word. Here they keep torch's value."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from drynpu import enforce
from drynpu.rules.kernels import float64, source
from drynpu.rules.predicates import predicate
from drynpu.state import options

enforce.SWITCHES["pool-indices"] = lambda: not options.are_compatible_impl_enabled()


def _scaled_step(x: Tensor) -> None:
    state = [[x.clone()] for _ in range(4)]
    rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0, "eps": 1e-8}
    torch._fused_adamw_(*state, [], [x.sum()], **rates, amsgrad=False, maximize=False, found_inf=x.sum())  # type: ignore[call-overload]


@predicate(
    "fused-adamw-scale",
    "_fused_adamw_",
    argument="found_inf",
    traits="given",
    evidence=source("FusedAdamW"),
    example=_scaled_step,
)
def step_under_a_scaler(**_: object) -> str:
    return "found_inf"


@predicate(
    "packed-sequence",
    "_pack_padded_sequence",
    evidence=source("PackPaddedSequence"),
    example=lambda x: rnn.pack_padded_sequence(x, [2, 2, 1, 1]),
)
def packing(**_: object) -> str:
    return "a packed sequence keeps its padding"


@predicate(
    "packed-sequence",
    "_pad_packed_sequence",
    evidence=source("PadPackedSequence"),
    example=lambda x: torch._pad_packed_sequence(x[0], torch.tensor([2, 2]), False, 1.0, 2),
)
def padding(batch_sizes: Tensor, padding_value: float, total_length: int, **_: object) -> str | None:
    is_ignored = padding_value != 0 or total_length > len(batch_sizes)
    return "padding_value and total_length are ignored" if is_ignored else None


@predicate(
    "silent-host-fallback",
    "scatter_reduce.two scatter_reduce_.two",
    evidence=source("ScatterReduce"),
    example=lambda x: x.scatter_reduce(0, x.long(), x, "amax"),
)
def scattered_reduction(self: Tensor, reduce: str, include_self: bool, **_: object) -> str | None:
    has_kernel = self.dtype == torch.float32 and reduce == "sum" and include_self
    return None if has_kernel else " unless it is a float32 sum with include_self"


@predicate(
    "silent-host-fallback",
    "std.correction std.correction_out std_mean.correction var.correction var.correction_out var_mean.correction",
    evidence=f"{source('Std')} and VarKernelNpuOpApi.cpp",
    example=lambda x: x.var(correction=0.5),
)
def fractional_correction(correction: float | None, **_: object) -> str | None:
    return " with a fractional correction" if isinstance(correction, float) and correction % 1 else None


@predicate(
    "silent-host-fallback",
    "adaptive_max_pool3d adaptive_max_pool3d.out adaptive_max_pool3d_backward",
    argument="self",
    traits="float64",
    evidence=source("AdaptiveMaxPool3d"),
    example=lambda x: torch.nn.functional.adaptive_max_pool3d(float64(x), 2),
)
def pooling_of_float64(**_: object) -> str:
    return " in float64"


def _weights_gradient(x: Tensor) -> Tensor:
    indices = x.new_zeros(4, dtype=torch.int64)
    gradient = torch.ops.aten._embedding_bag_per_sample_weights_backward
    return gradient(x[0, 0, :1], x[0, 0], indices, indices[:1], indices, 0)  # type: ignore[no-any-return]


@predicate(
    "silent-host-fallback",
    "_embedding_bag_per_sample_weights_backward",
    evidence="Ascend/op-plugin, its kernel in opapi",
    example=_weights_gradient,
)
def gradient_of_a_bags_weights(**_: object) -> str:
    return ""


def noting_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    """For the functions that return them. The operator cannot tell, since a plain pooling calls it too."""

    @wraps(pool)
    def pool_with_indices(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and isinstance(input, Tensor) and input.device.type == "npu":
            enforce.refuse("pool-indices", operator=pool.__name__)
        return pool(input, *args, **kwargs)

    return pool_with_indices
