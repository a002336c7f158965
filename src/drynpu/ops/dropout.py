"""Dropout masks: one bit an element, least significant first, 1 to keep. A seed and an offset fix the bits."""

from __future__ import annotations

import hashlib
import math

import torch
from torch import Tensor

from drynpu.ops.blocks import slices
from drynpu.ops.call import Call, Out
from drynpu.ops.registry import operator
from drynpu.state.random import _get_generator

_OFFSET_STEP = 12  # the card asks for 10, which its generator rounds up to a multiple of 4
_BYTES_AT_ONCE = 2**15
_DRAW_RESOLUTION = 2**24


def mask_bytes(elements: int) -> int:
    return (elements + 127) // 128 * 16


def draw_state(device: torch.device) -> tuple[int, int]:
    """The card's seed, as a signed number, and its offset, which moves on."""
    generator = _get_generator(device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return (seed + 2**63) % 2**64 - 2**63, offset


def make_mask(elements: int, p: float, seed: int, offset: int, device: torch.device) -> Tensor:
    digest = hashlib.blake2s(f"{seed} {offset}".encode(), digest_size=8).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
    threshold = round(p * _DRAW_RESOLUTION) / _DRAW_RESOLUTION  # so that 0.1 and 1 - 0.9 agree
    places = 1 << torch.arange(8, dtype=torch.uint8, device="cpu")
    mask = torch.zeros(mask_bytes(elements), dtype=torch.uint8, device=device)
    for part in slices((elements + 7) // 8, _BYTES_AT_ONCE):
        draws = torch.rand(part.stop - part.start, 8, generator=generator, dtype=torch.float32, device="cpu")
        mask[part].copy_(((draws >= threshold) * places).sum(1, dtype=torch.uint8))
    return mask


def read_bits(mask: Tensor, start: int, count: int) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    bits = (mask[start // 8 : (start + count + 7) // 8, None] >> places) & 1
    return bits.view(-1)[start % 8 : start % 8 + count]


def _plan(call: Call) -> list[Out]:
    call.require(0 <= call.p <= 1, f"dropout probability has to be between 0 and 1, but got {call.p}")
    call.require(all(size >= 0 for size in call.size), f"size must not be negative, but got {call.size}")
    return [Out([mask_bytes(math.prod(call.size))], torch.uint8)]


@operator(
    "_npu_dropout_gen_mask.Tensor",
    _plan,
    limits="The bits that attention uses for the same seed and offset; not the card's own bits",
)
def dropout_gen_mask(call: Call) -> Tensor:
    return make_mask(math.prod(call.size), call.p, call.seed, call.offset, call.device)
