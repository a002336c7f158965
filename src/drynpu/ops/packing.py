"""The card's packed numbers, and exact integer arithmetic on them."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.blocks import slices

INT4_PER_WORD = 8
PACKED_SCALES = (torch.int64, torch.uint64)
# A packed scale: the top 19 bits of a float32, a 9-bit offset from bit 37, and bit 46 set.
_DROPPED_BITS = 13
_OFFSET_SHIFT = 37
_MARK = 1 << 46
_EXACT_TERMS = 1024  # so many products of int8 numbers sum exactly in float32


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round half to even, and clamp. `torch.quint4x2` gives packed int4."""
    if dtype == torch.quint4x2:
        return pack_int4(values.round().clamp_(-8, 7))
    limits = torch.iinfo(dtype)
    if dtype == torch.int32:  # whose largest value float32 cannot hold
        return values.round().clamp_(limits.min, 2**31).long().clamp_(max=limits.max).to(dtype)
    return values.round().clamp_(limits.min, limits.max).to(dtype)


def pack_nibbles(values: Tensor) -> Tensor:
    """Two neighbours along the last axis to a byte, the first in the low half."""
    nibbles = values.to(torch.int8).view(torch.uint8) & 0xF
    return (nibbles[..., ::2] | (nibbles[..., 1::2] << 4)).contiguous()


def pack_int4(values: Tensor) -> Tensor:
    words = pack_nibbles(values).view(-1).view(torch.int32)
    return words.view(*values.shape[:-1], values.shape[-1] // INT4_PER_WORD)


def unpack_int4(words: Tensor, axis: int = -1) -> Tensor:
    words = words.transpose(axis, -1)
    pairs = words.contiguous().view(-1).view(torch.int8)
    values = torch.stack([(pairs << 4) >> 4, pairs >> 4], -1)
    return values.view(*words.shape[:-1], words.shape[-1] * INT4_PER_WORD).transpose(axis, -1)


def packed_axis(weight: Tensor) -> int:
    """Words run along memory: down the columns of a weight that was packed and then transposed."""
    transposed = weight.stride(-2) == 1 and weight.stride(-1) == weight.shape[-2] and weight.shape[-2] != 1
    return -2 if transposed else -1


def matrix_shape(weight: Tensor, axis: int | None = None) -> list[int]:
    """The shape of a matrix, in numbers rather than words."""
    shape = list(weight.shape)
    if weight.dtype == torch.int32:
        shape[axis or packed_axis(weight)] *= INT4_PER_WORD
    return shape


def matrix_of(weight: Tensor, axis: int | None = None) -> Tensor:
    return unpack_int4(weight, axis or packed_axis(weight)) if weight.dtype == torch.int32 else weight


def pack_scale(scale: Tensor, offset: Tensor | None, nearest: bool) -> Tensor:
    bits = scale.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    if nearest:  # half to even
        bits += (1 << _DROPPED_BITS - 1) - 1 + ((bits >> _DROPPED_BITS) & 1)
    packed = (bits >> _DROPPED_BITS << _DROPPED_BITS) | _MARK
    if offset is None:
        return packed
    return packed | ((offset.round().clamp_(-256, 255).long() & 0x1FF) << _OFFSET_SHIFT)


def unpack_scale(scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """A float32 scale, and the offset if it was packed with one."""
    if scale.dtype not in PACKED_SCALES:
        return scale.float(), None
    bits = scale.view(torch.int64)
    return bits.to(torch.int32).view(torch.float32), ((((bits >> _OFFSET_SHIFT) & 0x1FF) ^ 256) - 256).float()


def integer_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The exact int32 product, from float32 matmuls: the card has no integer one."""
    terms = left.shape[-1]
    first, *rest = slices(terms, _EXACT_TERMS) or [slice(0, 0)]
    product = (left[..., first].float() @ right[..., first, :].float()).int()
    for part in rest:
        product += (left[..., part].float() @ right[..., part, :].float()).int()
    return product


def dequantise(
    weight: Tensor, scale: Tensor, offset: Tensor | None, group: int = 0, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`(weight + offset) * scale` in `dtype`, given as float32. With a `group`, a row of the factors serves so many."""

    def spread(factor: Tensor) -> Tensor:
        return factor[torch.arange(weight.shape[-2], device=weight.device) // group] if group else factor

    values = weight.to(torch.float16 if dtype == torch.float16 else torch.float32)  # as the vendor's references do
    if offset is not None:
        values += spread(offset)
    return values.mul_(spread(scale)).to(dtype).float()
