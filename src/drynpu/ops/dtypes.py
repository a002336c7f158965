"""Arguments of schema type `int` that name a dtype: torch's own number for it, or a constant of the vendor's."""

from __future__ import annotations

from collections.abc import Collection

import torch

from drynpu.ascend.dtypes import DTYPE_CONSTANTS
from drynpu.ops.call import Call, either

# c10::ScalarType, in order. The dispatcher turns a torch.dtype into its position here.
_SCALAR_TYPES = """
    uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 qint32
    bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz
    float8_e4m3fnuz uint16 uint32 uint64 uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7
    float8_e8m0fnu float4_e2m1fn_x2
"""
_NAMES = dict(enumerate(_SCALAR_TYPES.split())) | {number: name for name, number in DTYPE_CONSTANTS.items()}


def dtype_argument(call: Call, name: str, choices: Collection[torch.dtype], said: str = "") -> torch.dtype | None:
    value = getattr(call, name)
    if value is None:
        return None
    spelling = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else _NAMES.get(value, str(value))
    dtype: torch.dtype | None = vars(torch).get(spelling)
    if dtype not in choices:
        call.fail(f"{name} must be {either(choices)} on this chip, but got {spelling}" + (said and f": {said}"))
    return dtype


def expect_no_reinterpretation(call: Call, **tensors: torch.Tensor | None) -> None:
    """Arguments such as `x_dtype` say that a tensor's bytes hold a type that only later chips have."""
    for name, tensor in tensors.items():
        if tensor is not None and call.given(name):
            dtype_argument(call, name, (tensor.dtype,))
