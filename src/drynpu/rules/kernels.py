"""The checks that the vendor's adapter makes of torch's own operators, where the CPU makes none.

`tools/adapter_checks.tsv` accounts for every check in that source.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drynpu.rules.predicates import predicate
from drynpu.state.formats import internal_format_of

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_NO_FLOAT64_SORT = "Input data type should not be float64"
_SCALAR_NAMES = {
    **{torch.bool: "Bool", torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int"},
    **{torch.int64: "Long", torch.uint16: "UInt16", torch.uint32: "UInt32", torch.float16: "Half"},
    **{torch.bfloat16: "BFloat16", torch.float32: "Float", torch.float64: "Double"},
    **{torch.complex64: "ComplexFloat", torch.complex128: "ComplexDouble"},
}


def source(name: str) -> str:
    return f"Ascend/op-plugin, {name}KernelNpuOpApi.cpp"


def float64(x: Tensor) -> Tensor:
    """For examples, since `double()` gives float32 on the card."""
    return x.to(x.device, torch.float64)


@predicate(
    "adapter-dtype",
    "_linalg_svd _linalg_svd.U",
    argument="A",
    traits="float16 bfloat16 float64 complex64 complex128",
    evidence=source("LinalgSvd"),
    example=lambda x: torch.linalg.svd(float64(x)),
)
def svd_of_another_dtype(A: Tensor, **_: object) -> str:
    return f"svd_npu only supported Float, but get {_SCALAR_NAMES[A.dtype]}"


@predicate(
    "adapter-dtype",
    "sort.stable sort.values_stable",
    argument="self",
    traits="float64",
    evidence=source("Sort"),
    example=lambda x: float64(x).sort(stable=True),
)
def stable_sort_of_float64(stable: bool | None, **_: object) -> str | None:
    """torch's plain sort comes here too, with `stable=False`, and the card's does not."""
    return None if stable is False else _NO_FLOAT64_SORT


@predicate(
    "adapter-dtype",
    "isin.Tensor_Tensor isin.Tensor_Tensor_out",
    traits="float64",
    evidence=f"{source('IsIn')}, which sorts stably when it has many values to look for",
    example=lambda x: torch.isin(float64(x), float64(x)),
)
def search_among_many_float64(elements: Tensor, test_elements: Tensor, **_: object) -> str | None:
    sorts = elements.numel() and test_elements.numel() >= int(10 * int(elements.numel()) ** 0.145)
    return _NO_FLOAT64_SORT if sorts and _promoted(elements, test_elements) == torch.float64 else None


@predicate(
    "adapter-dtype",
    "upsample_bilinear2d upsample_bilinear2d.out",
    argument="self",
    traits="float64",
    evidence=source("UpsampleBilinear2d"),
    example=lambda x: functional.interpolate(float64(x), scale_factor=2, mode="bilinear"),
)
def bilinear_float64(**_: object) -> str:
    return "upsample_binlinear_2d not support torch.fp64 dtypes"  # so spelt


@predicate(
    "adapter-dtype",
    "round.decimals round.decimals_out round_.decimals",
    argument="self",
    traits="uint8 int8 int16",
    evidence=source("RoundDecimals"),
    example=lambda x: x.short().round(decimals=0),
)
def rounding_of_short_integers(self: Tensor, **_: object) -> str:
    return f"\"round_npu\" not implemented for '{_SCALAR_NAMES[self.dtype]}'"


@predicate(
    "adapter-dtype",
    "random_ random_.from",
    argument="self",
    traits="uint16 uint32",
    evidence=source("Random"),
    example=lambda x: x.to(torch.uint16).random_(0, 9),
)
def draw_of_wide_unsigned(self: Tensor, **_: object) -> str:
    return f"self scalar_type:{_SCALAR_NAMES[self.dtype]} is not surpported"  # so spelt


@predicate(
    "adapter-dtype",
    "_local_scalar_dense",
    argument="self",
    traits="complex32",
    evidence="Ascend/pytorch, LocalScalarDenseNpu.cpp",
    example=lambda x: x.flatten()[:1].to(torch.complex32).item(),
)
def reading_of_complex32(**_: object) -> str:
    return "\"_local_scalar_dense_npu\" not implemented for 'ComplexHalf'"


def _promoted(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, (x.dtype for x in [x for x in tensors if x.dim()] or tensors))


def with_number(dtype: torch.dtype, number: object) -> torch.dtype:
    """`torch.result_type`, with no call on a tensor that may be being traced."""
    if isinstance(number, complex):
        return torch.promote_types(dtype, torch.complex64)
    if isinstance(number, float | torch.SymFloat) and not (dtype.is_floating_point or dtype.is_complex):
        return torch.get_default_dtype()
    return torch.int64 if dtype == torch.bool and not isinstance(number, bool) else dtype


def _real(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex or dtype.is_floating_point else torch.float32


def _of_three(self: Tensor, tensor1: Tensor, tensor2: Tensor, out: Tensor, **_: object) -> torch.dtype:
    """What cannot be cast at all, the card first refuses in the CPU's words."""
    dtype = _promoted(self, tensor1, tensor2)
    return dtype if torch.can_cast(dtype, out.dtype) else out.dtype


# The dtype that `out` has to have, where the CPU would convert to it.
_OUT_DTYPES: dict[str, Callable[..., torch.dtype]] = {
    "addcdiv.out addcmul.out": _of_three,
    "angle.out": lambda self, **_: _real(self.dtype),
    "logit.out std.correction_out var.correction_out": lambda self, **_: self.dtype,
    "pow.Tensor_Scalar_out": lambda self, exponent, **_: with_number(self.dtype, exponent),
    "stack.out": lambda tensors, **_: tensors[0].dtype,
}


def _declare_out_dtype(operators: str, wanted: Callable[..., torch.dtype]) -> None:
    @predicate(
        "adapter-dtype",
        operators,
        evidence="Ascend/pytorch, OpPreparation.cpp; Ascend/op-plugin, each operator's kernel",
        example=lambda x: torch.addcmul(x, x, x, out=x.half()),
    )
    def out_of_another_dtype(out: Tensor, **arguments: Any) -> str | None:
        if arguments.get("tensors") == [] or (dtype := wanted(**arguments, out=out)) == out.dtype:
            return None
        expected, given = (_SCALAR_NAMES.get(each, each) for each in (dtype, out.dtype))
        return f"expected dtype {expected} but got dtype {given}"


for _operators, _wanted in _OUT_DTYPES.items():
    _declare_out_dtype(_operators, _wanted)


@predicate(
    "adapter-argument",
    "affine_grid_generator_backward",
    argument="grad",
    max_rank=4,
    evidence=source("AffineGridGeneratorBackward"),
    example=lambda x: torch.ops.aten.affine_grid_generator_backward(x[None, ..., :3], [1, 1, 2, 4, 4], False),
)
def gradient_of_a_volumes_grid(**_: object) -> str:
    return "AffineGridGeneratorBackward needs 4d (spatial) input."


@predicate(
    "adapter-argument",
    "arange.start_out",
    argument="out",
    traits="uint8 int8 int16 int32",
    evidence=source("Arange"),
    example=lambda x: torch.arange(0, 2, 0.5, dtype=torch.int32, device=x.device),
)
def step_that_is_cut_to_zero(step: float, **_: object) -> str | None:
    return "step must be nonzero" if isinstance(step, float) and 0 < abs(step) < 1 else None


@predicate(
    "adapter-argument",
    "_pdist_forward _cdist_backward",
    evidence=f"{source('Pdist')} and CdistBackwardNpuOpApi.cpp",
    example=lambda x: functional.pdist(x[0, 0], 1e39),
)
def power_beyond_float32(p: float, **arguments: object) -> str | None:
    if not _LARGEST_FLOAT < p < math.inf:
        return None
    return "p exceeds the maximum value of float" if "cdist" in arguments else "p dose not support float64"  # so spelt


@predicate(
    "adapter-argument",
    "native_dropout_backward",
    evidence=source("NativeDropout"),
    example=lambda x: torch.ops.aten.native_dropout_backward(x, x > 0, 0.5),
)
def dropout_that_shrinks(scale: float, **_: object) -> str | None:
    is_fine = scale == 0 or scale >= 1
    return None if is_fine else f"scale has to be 0 or greater than or equal to 1, but got {scale}"


@predicate(
    "adapter-argument",
    "topk.values",
    evidence=source("TopK"),
    example=lambda x: torch.topk(x.sum(), 0, out=(x.sum(), x.sum().long())),
)
def none_of_a_scalar(self: Tensor, k: int, values: Tensor, **_: object) -> str | None:
    is_refused = self.dim() == 0 and k == 0 and values.dtype != torch.int64
    return "Expected out tensor to have dtype long int" if is_refused else None


@predicate(
    "channels-last",
    "resize_as_",
    argument="memory_format",
    traits="channels_last",
    evidence="Ascend/pytorch, ResizeNpu.cpp",
    example=lambda x: x.clone().resize_as_(x, memory_format=torch.channels_last),
)
def resized_to_channels_last(**_: object) -> str:
    return "NPU only support format is contiguous_format or preserve_format."


@predicate(
    "device-mismatch",
    "embedding",
    evidence=source("Embedding"),
    example=lambda x: functional.embedding(torch.tensor(0), x[0, 0]),
)
def index_on_the_host(weight: Tensor, indices: Tensor, **_: object) -> str | None:
    """The device itself refuses indices that are no scalar."""
    if indices.dim() or weight.device == indices.device:
        return None
    return f"Expected all tensors to be on the same device, but found {weight.device} and {indices.device}"


@predicate(
    "other-chip-operator",
    "_scaled_mm _scaled_mm.out _scaled_mm_v2 _scaled_mm_v2.out",
    evidence=source("ScaledMm"),
    example=lambda x: torch._scaled_mm(y := x[0, 0].to(torch.uint8).view(torch.float8_e5m2), y, x.sum(), x.sum()),
)
def scaled_product(**_: object) -> str:
    return "_scaled_mm is supported only on the Ascend950 platform and after."


def _in_nz(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_format_cast(x, 29)  # type: ignore[no-any-return]


@predicate(
    "nz-weight",
    "addmm addmm.out mm mm.out",
    argument="mat2",
    traits="internal_format",
    evidence="vllm-project/vllm-ascend 10287 and 16292",
    example=lambda x: x[0, 0].half() @ _in_nz(x[0, 0, :, :1].half()),
)
def narrow_nz_weight(mat2: Tensor, **arguments: Any) -> str | None:
    """In float32, or beside another operand in NZ, the product takes an older kernel."""
    others = [internal_format_of(value) for value in arguments.values() if isinstance(value, Tensor)]
    takes_nz = internal_format_of(mat2) == "FRACTAL_NZ" and mat2.dtype != torch.float32 and not any(others)
    return f"mat2 is {list(mat2.shape)}" if takes_nz and 1 in mat2.shape else None
