"""Which keys a query row sees under each of the card's sparse modes."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from drynpu.ops.call import Call

_FAR = 2**40
_SIDE = 2048
_SAMPLED_ROWS = slice(0, _SIDE, 89)  # reaches the last row


class Sparse(IntEnum):
    DEFAULT = 0
    WHOLE_MASK = 1
    CAUSAL_FROM_TOP = 2
    CAUSAL_FROM_BOTTOM = 3
    BAND = 4
    PREFIX = 5
    COMPRESSED_PREFIX = 6
    BAND_LAST = 7  # a split sequence: the last is a band, the others are causal from the bottom
    BAND_FIRST = 8  # the first is a band, the others are causal from the top
    TREE = 9  # for speculative decoding: a mask over the new tokens, which see all older keys


# In the other modes the mask is a fixed triangle, and the mode says what is hidden.
FULL_MASK_MODES = (Sparse.DEFAULT, Sparse.WHOLE_MASK, Sparse.PREFIX)


class Window(NamedTuple):
    """Row i sees key j if i + low <= j <= i + high, or if j < prefix."""

    low: int = -_FAR
    high: int = _FAR
    prefix: int = 0

    def keys_of(self, rows: slice, keys: int) -> slice:
        """The keys that any of the rows sees."""
        return slice(max(0, rows.start + self.low), min(keys, max(self.prefix, rows.stop + self.high)))

    def edge_of(self, rows: slice, keys: slice) -> slice:
        """The keys that some of the rows may not see."""
        if rows.stop - 1 + self.low > keys.start:
            return keys
        return slice(min(keys.stop, max(keys.start, rows.start + self.high + 1)), keys.stop)

    def hides_rows(self, rows: slice, keys: int) -> bool:
        return bool(rows.start + self.high < 0 or rows.stop + self.low > keys or self.low > self.high)

    def hidden(self, rows: slice, keys: slice, device: torch.device) -> Tensor | None:
        if keys.start == keys.stop or (
            rows.stop - 1 + self.low <= keys.start and keys.stop - 1 <= rows.start + self.high
        ):
            return None
        shift = rows.start - keys.start
        seen = torch.ones(rows.stop - rows.start, keys.stop - keys.start, dtype=torch.bool, device=device)
        seen.tril_(shift + self.high)
        if self.low > -_FAR:
            seen.triu_(shift + self.low)
        if self.prefix > keys.start:
            seen[:, : self.prefix - keys.start] = True
        return seen.logical_not_()


def window(mode: int, rows: int, keys: int, before: int, after: int, prefix: int = 0) -> Window:
    before, after, lag = min(before, _FAR), min(after, _FAR), keys - rows
    match mode:
        case Sparse.DEFAULT:
            return Window(-before, after)
        case Sparse.CAUSAL_FROM_TOP | Sparse.BAND_FIRST:
            return Window(high=0)
        case Sparse.CAUSAL_FROM_BOTTOM | Sparse.BAND_LAST:
            return Window(high=lag)
        case Sparse.BAND:
            return Window(lag - before, lag + after)
        case Sparse.COMPRESSED_PREFIX:
            return Window(high=lag, prefix=prefix)
    return Window()


def compressed_shapes(mode: int) -> list[tuple[int, ...]]:
    shape = (_SIDE * 3 // 2 if mode == Sparse.COMPRESSED_PREFIX else _SIDE, _SIDE)
    return [shape, (1, *shape), (1, 1, *shape)]


@cache
def _sampled_triangle() -> Tensor:
    positions = torch.arange(_SIDE, device="cpu")
    return positions > positions[_SAMPLED_ROWS, None]


def expect_triangle(call: Call) -> None:
    """The card reads the compressed mask, and with any other content it is silently wrong."""
    sample = call.atten_mask.reshape(-1, _SIDE)[_SAMPLED_ROWS].cpu().bool()
    if not torch.equal(sample, _sampled_triangle()):
        call.fail(
            f"with sparse_mode={call.sparse_mode}, atten_mask must be 1 above the diagonal and 0 elsewhere "
            f"(1 means masked out): torch.ones({_SIDE}, {_SIDE}).triu(1).bool()"
        )
