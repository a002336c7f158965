"""Cuts row-wise work into blocks, so that float32 scratch stays in cache and adds little to the card's peak memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**18


def blocks(shape: Sequence[int], whole: int = 1) -> Iterator[Any]:
    """Indices that cover `shape`, keep its rank, and never cut its last `whole` axes."""
    if len(shape) <= whole or math.prod(shape) <= BLOCK_ELEMENTS:
        yield ...
        return
    axis = 0
    while axis < len(shape) - whole - 1 and math.prod(shape[axis + 1 :]) > BLOCK_ELEMENTS:
        axis += 1
    step = max(1, BLOCK_ELEMENTS // math.prod(shape[axis + 1 :]))
    yield from itertools.product(*(slices(size, 1) for size in shape[:axis]), slices(shape[axis], step))


def slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def in_float32(out: Tensor, whole: int = 1) -> Iterator[tuple[Any, Tensor]]:
    """Each block of `out`, and float32 room for its values, which are rounded into `out` when the loop moves on."""
    scratch = None
    for block in blocks(out.shape, whole):
        target = out[block]
        if out.dtype == torch.float32:
            yield block, target
            continue
        if scratch is None or scratch.shape != target.shape:
            scratch = target.new_empty(target.shape, dtype=torch.float32)
        yield block, scratch
        target.copy_(scratch)
