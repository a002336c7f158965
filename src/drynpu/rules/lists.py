"""The operators on lists of tensors, which optimizers call."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drynpu import enforce
from drynpu.rules.kernels import float64, source, with_number
from drynpu.rules.predicates import predicate

_FOREACH = "Ascend/op-plugin, the files Foreach*OpApi.cpp"
_FLOATS_ONLY = "input must be half, float or bfloat16"
_WITH_INT32 = "input must be half, float, int32 or bfloat16"
_WIDE = "float64 complex64 complex128"


def _is_dense(tensor: Tensor) -> bool:
    spans = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1)
    return all(stride == math.prod(size for _, size in spans[:place]) for place, (stride, _) in enumerate(spans))


def _lie_alike(lists: Sequence[Sequence[Tensor]]) -> bool:
    """torch's `check_fast_path_restrictions`: one dtype and device, no gaps, and the same strides in each list."""
    first = lists[0][0]
    return all(
        (x.dtype, x.device, x.layout) == (first.dtype, first.device, torch.strided)
        and _is_dense(x)
        and x.shape == own.shape
        and all(size == 1 or one == other for size, one, other in zip(x.shape, x.stride(), own.stride(), strict=True))
        for tensors in lists
        for x, own in zip(tensors, lists[0], strict=False)
    )


def _forms(names: str) -> str:
    return " ".join(
        f"_foreach_{name}{mark}{dot}{overload}"
        for mark in ("", "_")
        for name, dot, overload in (each.partition(".") for each in names.split())
    )


def _takes_the_kernel(tensors: Sequence[Tensor], numbers: Sequence[Any] = ()) -> bool:
    """Other lists go tensor by tensor, and so do those that a number would promote."""
    return _lie_alike([tensors]) and all(with_number(tensors[0].dtype, each) == tensors[0].dtype for each in numbers)


def _declare_unary(names: str, phrase: str) -> None:
    @predicate(
        "foreach-dtype",
        names,
        argument="self",
        traits=_WIDE,
        evidence=_FOREACH,
        example=lambda x: torch._foreach_neg([float64(x)]),
    )
    def list_of_a_wide_dtype(self: Sequence[Tensor], **numbers: Any) -> str | None:
        given = [*numbers.get("scalars", ()), *([numbers["scalar"]] if "scalar" in numbers else ())]
        return phrase if _takes_the_kernel(self, given) else None


_declare_unary(_forms("exp expm1 log log10 log1p log2 reciprocal div.Scalar div.ScalarList"), _FLOATS_ONLY)
_declare_unary(_forms("neg"), "input must be half or float or int32 or bfloat16")
_declare_unary("_foreach_zero_", "input must be half, float, int or short or bfloat16")


@predicate(
    "foreach-dtype",
    _forms("sub.Scalar"),
    argument="self",
    traits=f"{_WIDE} uint8 int8 int16 int64",
    evidence=_FOREACH,
    example=lambda x: torch._foreach_sub([x.long()], 1),
)
def subtraction_from_a_list(self: Sequence[Tensor], scalar: Any) -> str | None:
    return _WITH_INT32 if _takes_the_kernel(self, [scalar]) else None


@predicate(
    "foreach-dtype",
    _forms("pow.Scalar"),
    argument="self",
    traits=_WIDE,
    evidence=_FOREACH,
    example=lambda x: torch._foreach_pow([float64(x)], 2),
)
def power_of_a_list(self: Sequence[Tensor], exponent: Any) -> str | None:
    return _WITH_INT32 if _takes_the_kernel(self, [exponent]) else None


@predicate(
    "foreach-dtype",
    _forms("addcmul.Tensor"),
    argument="self",
    traits=_WIDE,
    evidence=_FOREACH,
    example=lambda x: torch._foreach_addcmul([y := float64(x)], [y], [y], torch.ones(1)),
)
def products_added_to_a_list(self: Sequence[Tensor], tensor1: Any, tensor2: Any, **_: object) -> str | None:
    return _WITH_INT32 if _lie_alike([self, tensor1, tensor2]) else None


def _fused_sgd(x: Tensor) -> None:
    options = {"weight_decay": 0, "momentum": 0, "lr": 0.1, "dampening": 0}
    torch._fused_sgd_([x.clone()], [x], [], **options, nesterov=False, maximize=False, is_first_step=False)  # type: ignore[call-overload]


@predicate("fused-sgd", "_fused_sgd_ _fused_sgd_.tensor_lr", evidence=source("FusedSgd"), example=_fused_sgd)
def beyond_fused_sgd(
    self: Sequence[Tensor], grads: Sequence[Tensor], momentum: float, lr: Any, **_: object
) -> str | None:
    if isinstance(lr, Tensor) and lr.device != self[0].device:
        return "lr must be on the same NPU device as the params"
    if momentum <= 0:
        return f"momentum must be positive, but got {momentum:g}"
    if not _lie_alike([self, grads]):
        return "Expected check_fast_path_restrictions({params, grads}) to be true, but got false"
    return None


def is_handed_the_scaler(optimizer: Any) -> bool:
    """The vendor's scalers pass themselves to an optimizer that unscales for itself. torch's fused ones refuse that."""
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return False
    parameters = inspect.signature(type(optimizer).step).parameters.values()
    takes_it = any(each.name == "grad_scaler" or each.kind is each.VAR_KEYWORD for each in parameters)
    if not takes_it:
        enforce.refuse("scaler-fused-optimizer", operator=type(optimizer).__name__)
    return takes_it
