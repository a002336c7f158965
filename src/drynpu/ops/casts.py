"""Casts of dtype and of storage format. A format is a label on the storage: the bytes stay in base layout."""

from __future__ import annotations

import math
import warnings
from functools import cache

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from drynpu.ops.call import FLOATS, Call, Out, like
from drynpu.ops.dtypes import dtype_argument, expect_no_reinterpretation
from drynpu.ops.formats import Format
from drynpu.ops.registry import Backward, operator
from drynpu.state.formats import LABEL, set_format
from drynpu.state.options import config

# The internal formats, each with its base format.
_BASES = {
    **dict.fromkeys((Format.NC1HWC0, Format.FRACTAL_Z, Format.NC1HWC0_C04), Format.NCHW),
    **dict.fromkeys((Format.NDHWC, Format.NDC1HWC0, Format.FRACTAL_Z_3D), Format.NCDHW),
    **{member: Format.ND for member in Format if member.name.startswith("FRACTAL_NZ")},
}
_TILE_ROWS = 16
_CASTABLE = (
    *(*FLOATS, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)
_UNCHANGED = Backward(lambda call, grad: {"self": grad})  # autograd casts it to the input's dtype


def _storage_rank(tensor: Tensor) -> int:
    return (tensor if tensor._base is None else tensor._base).dim()


def _natural(tensor: Tensor) -> Format:
    return {4: Format.NCHW, 5: Format.NCDHW}.get(_storage_rank(tensor), Format.ND)


def _format_of(tensor: Tensor) -> Format:
    return _natural(tensor) if is_fake(tensor) else getattr(tensor.untyped_storage(), LABEL, _natural(tensor))


def _label(tensor: Tensor, label: Format) -> Tensor:
    if not is_fake(tensor):
        set_format(tensor, label)
    return tensor


@cache
def _warn_once(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def _wanted(call: Call) -> Format:
    call.one_of("acl_format", [member.value for member in Format if member != Format.UNDEFINED])
    return Format(call.acl_format)


def _granted(tensor: Tensor, wanted: Format) -> Format:
    """The format that the card gives to new storage for `tensor`."""
    if wanted in _BASES and not config.allow_internal_format:
        _warn_once(
            "Cannot create tensor with internal format while allow_internal_format=False: using the base format."
        )
        wanted = _BASES[wanted]
    if wanted == Format.FRACTAL_NZ and _storage_rank(tensor) < 2:
        _warn_once("Cannot create tensor with NZ format while dim < 2: using ND.")
        return Format.ND
    if wanted in (Format.NCHW, Format.NCDHW) or (wanted == Format.ND and _format_of(tensor) in _BASES):
        natural = _natural(tensor)
        if wanted == Format.ND:  # NZ is laid over ND, and the 5-D formats return to it as asked
            return natural if _BASES[_format_of(tensor)] == natural == Format.NCHW else wanted
        return Format.ND if (wanted, natural) == (Format.NCHW, Format.NCDHW) else natural
    return wanted


def _needs_no_copy(tensor: Tensor, wanted: Format) -> bool:
    return wanted == (current := _format_of(tensor)) or (wanted not in _BASES and current not in _BASES)


@operator("get_npu_format", None, limits="Compiled code keeps the answer from when it was traced")
def _get_npu_format(call: Call) -> int:
    return int(_format_of(call.self))


def _plan_copy(call: Call) -> list[Tensor]:
    _wanted(call)
    return [call.self]


@operator("_npu_format_cast", _plan_copy, backward=_UNCHANGED)
@operator("_npu_format_cast.aclnn", _plan_copy, backward=_UNCHANGED)
def _copy_in_format(call: Call) -> Tensor:
    source, wanted = call.self, Format(call.acl_format)
    label = wanted if _needs_no_copy(source, wanted) else _granted(source, wanted)
    return _allocate(call, torch.empty_like(source, device="meta"), label).copy_(source)


def _allocate(call: Call, model: Tensor, label: Format) -> Tensor:
    elements = model.numel()
    if label == Format.FRACTAL_NZ and model.dim() > 1:  # it takes memory in whole tiles
        narrow = call.given("customize_dtype") and dtype_argument(call, "customize_dtype", _CASTABLE)
        tile_columns = 32 // (narrow.itemsize if narrow else min(model.itemsize, 2))
        *batch, rows, columns = model.shape
        elements = math.prod(batch) * (rows + -rows % _TILE_ROWS) * (columns + -columns % tile_columns)
    return _label(model.new_empty(elements, device=call.device).as_strided_(model.shape, model.stride()), label)


@operator("empty_with_format", None, limits="No `base_addr_aligned_kb`")
def empty_with_format(call: Call) -> Tensor:
    call.require(call.device.type == "npu", f"Expected NPU tensor, but got the device {call.device}")
    call.require(not call.pin_memory, "Only dense CPU tensors can be pinned")
    call.one_of("layout", [torch.strided])
    call.refuse_given("base_addr_aligned_kb")
    model = torch.empty(call.size, dtype=call.dtype, device="meta")
    return _allocate(call, model, _granted(model, _wanted(call)))


@operator(
    "npu_format_cast",
    None,
    limits="An internal format needs `torch.npu.config.allow_internal_format`. Other operators do not pass it on",
)
def format_cast(call: Call) -> object:
    expect_no_reinterpretation(call, input_dtype=call.self)
    wanted = _wanted(call)
    if not is_fake(call.self) and _needs_no_copy(call.self, wanted):
        return _label(call.self, wanted)
    if call.customize_dtype is None:
        return torch.ops.npu._npu_format_cast.default(call.self, wanted.value)
    return torch.ops.npu._npu_format_cast.aclnn(call.self, wanted.value, call.customize_dtype)


@operator("npu_format_cast.Tensor", None)
def format_cast_like(call: Call) -> object:
    call.acl_format = _format_of(call.dst).value
    return format_cast(call)


@operator("npu_format_cast_.acl_format", None, limits="Relabels the storage, without NZ's padding")
def format_cast_in_place(call: Call) -> Tensor:
    expect_no_reinterpretation(call, input_dtype=call.self)
    wanted = _wanted(call)
    return _label(call.self, wanted if _needs_no_copy(call.self, wanted) else _granted(call.self, wanted))


@operator("npu_format_cast_", None)
def copy_across_formats(call: Call) -> object:
    expect_no_reinterpretation(call, input_dtype=call.self)
    return call.self.copy_(call.src)


def _plan_dtype_cast(call: Call) -> list[Out]:
    call.expect("self", _CASTABLE)
    expect_no_reinterpretation(call, input_dtype=call.self)
    return [like(call.self, dtype_argument(call, "dtype", _CASTABLE))]


@operator(
    "npu_dtype_cast",
    _plan_dtype_cast,
    backward=_UNCHANGED,
    limits="No 8-bit or 4-bit floats, which are for other chips",
)
def dtype_cast(call: Call) -> Tensor:
    return call.allocate()[0].copy_(call.self)
