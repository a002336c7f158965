"""Quantisation with one scale for each block of a row."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import HALVES, Call, Out, like
from drynpu.ops.dtypes import dtype_argument
from drynpu.ops.quantize import quantise_rows
from drynpu.ops.registry import operator

_BLOCK = 128


def _plan(call: Call) -> list[Out]:
    x = call.x
    call.require(x.dim() in (2, 3), "x must be 2 or 3 dimensional.")
    call.expect("x", HALVES)
    dtype_argument(call, "dst_type", (torch.int8,))
    call.one_of("round_mode", ("rint",))
    call.one_of("row_block_size", (1,))
    call.one_of("col_block_size", (_BLOCK,))
    call.require(call.min_scale >= 0, f"min_scale must not be negative, but got {call.min_scale}")
    if call.min_scale:
        call.refuse("min_scale, for which the vendor's formula and its example disagree,")
    if call.dst_type_max:
        call.refuse("dst_type_max, which is for other chips,")
    return [like(x, torch.int8), Out((*x.shape[:-1], (x.shape[-1] + _BLOCK - 1) // _BLOCK), torch.float32)]


@operator(
    "npu_dynamic_block_quant",
    _plan,
    limits="float16 or bfloat16, to int8, in blocks of 1 by 128. Refused: `min_scale`, `dst_type_max`",
)
def dynamic_block_quant(call: Call) -> tuple[Tensor, Tensor]:
    columns = call.x.shape[-1]
    padded = torch.nn.functional.pad(call.x.float(), (0, -columns % _BLOCK))
    values, scale = quantise_rows(padded.unflatten(-1, (padded.shape[-1] // _BLOCK, _BLOCK)), torch.int8)
    return values.flatten(-2)[..., :columns], scale
