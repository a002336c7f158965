"""Rotary embeddings that look their angles up by position, in a table whose rows are cosines and then sines."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, HALVES, INDICES, Call, Out, like
from drynpu.ops.registry import operator
from drynpu.ops.rotary import embed, joined

_first_table: dict[str, object] = {}


def _check_table(call: Call, dtypes: tuple[torch.dtype, ...]) -> int:
    """Gives how much of a head is turned."""
    call.expect("cos_sin_cache", dtypes, ranks=(2,))
    width: int = call.cos_sin_cache.shape[1]
    if width % 2 or not 0 < width <= call.head_size:
        call.fail(f"cos_sin_cache must have an even width of at most head_size={call.head_size}, but has {width}")
    return width


def _angles(call: Call) -> Tensor:
    """[*positions, 2, width / 2]"""
    call.expect_within("positions", call.positions, 0, len(call.cos_sin_cache))
    angles: Tensor = call.cos_sin_cache[call.positions].float()
    return angles.view(*angles.shape[:-1], 2, angles.shape[-1] // 2)


def _turned(x: Tensor, angles: Tensor, head_size: int, mode: str) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    if out.numel():
        cos, sin = (joined(half, half, mode)[:, None] for half in angles.unbind(1))
        heads = out.view(len(angles), -1, head_size)[..., : cos.shape[2]]
        heads.copy_(embed(heads, cos, sin, mode, torch.empty_like(heads)))
    return out


def _plan_mrope(call: Call) -> list[Out]:
    call.rotary_mode, call.cache_mode = call.rotary_mode or "half", call.cache_mode or "default"
    call.require(call.rotary_mode in ("half", "interleave"), "rotary_mode only support half or interleave")
    call.require(call.cache_mode in ("default", "interleave"), "cache_mode only support default or interleave")
    call.expect("query", FLOATS, ranks=(2,))
    call.expect("key", (call.query.dtype,), ranks=(2,))
    width, tokens = _check_table(call, (call.query.dtype,)), call.query.shape[0]
    for name in ("query", "key"):
        rows, hidden = getattr(call, name).shape
        if rows != tokens or hidden % call.head_size:
            call.fail(f"{name} must be [{tokens}, heads * head_size={call.head_size}], but is {[rows, hidden]}")
    step = 64 // call.query.itemsize
    for what, size in (("head_size", call.head_size), ("the width of cos_sin_cache", width)):
        call.documented(f"{what} modulo {step}", size % step, (0,))
    sections = call.mrope_section if any(call.mrope_section or ()) else []
    call.expect("positions", INDICES, (len(sections), tokens) if sections else (tokens,))
    if sections and (len(sections) not in (3, 4) or min(sections) < 0 or sum(sections) * 2 != width):
        call.fail(f"mrope_section must be 3 or 4 lengths that sum to {width // 2}, but got {sections}")
    call.require(len(sections) < 4 or call.cache_mode == "default", "cache_mode must be default with four sections")
    return [like(call.query), like(call.key)]


def _mixed(angles: Tensor, sections: list[int], cache_mode: str) -> Tensor:
    """One angle for each frequency, from the rows of positions: time, height and width."""
    if cache_mode == "default":
        return torch.cat([part[row] for row, part in enumerate(angles.split(sections, -1))], -1)
    for row in (1, 2):  # the vendor's formula bounds both by the second section
        turns = slice(row, sections[1] * 3, 3)
        angles[0, ..., turns] = angles[row, ..., turns]
    return angles[0]


@operator("npu_mrope", _plan_mrope, limits="`rotary_mode` is `half` or `interleave`; three or four sections, or none")
def mrope(call: Call) -> list[Tensor]:
    angles = _angles(call)
    if call.positions.dim() == 2:
        angles = _mixed(angles, call.mrope_section, call.cache_mode)
    return [_turned(x, angles, call.head_size, call.rotary_mode) for x in (call.query, call.key)]


def _plan_in_place(call: Call) -> list[Out]:
    call.expect("positions", INDICES)
    call.expect("query", HALVES, ranks=(2, 3, 4))
    call.expect("key", (call.query.dtype,), ranks=(call.query.dim(),))
    width = _check_table(call, (call.query.dtype, torch.float32))
    call.require(width == call.head_size, f"cos_sin_cache must be head_size={call.head_size} wide, but is {width}")
    tokens = call.positions.numel()
    for name in ("query", "key"):
        x = getattr(call, name)
        if x.shape[-1] % width or tokens not in (x.shape[0], x.shape[:2].numel() if x.dim() > 2 else x.shape[0]):
            call.fail(f"{name} must hold heads of {width} for each of {tokens} positions, but is {list(x.shape)}")
    return []


@operator("_npu_rotary_embedding", _plan_in_place, limits="Overwrites `query` and `key`, and turns whole heads")
def rotary_embedding(call: Call) -> list[Tensor]:
    last_row = call.cos_sin_cache[-1:].tolist()
    is_another = last_row != _first_table.setdefault("last_row", last_row)
    call.differs(is_another, "the first cos_sin_cache of the process is kept, and serves every later call")
    angles = _angles(call)
    angles = angles.view(call.positions.numel(), *angles.shape[-2:])
    for x in (call.query, call.key):
        x.copy_(_turned(x, angles, call.head_size, "half" if call.is_neox_style else "interleave"))
    return []
