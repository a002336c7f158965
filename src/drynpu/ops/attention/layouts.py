"""The card's layouts, spelt in Batch, Sequence, heads (N), width (D), H = N * D, and T for packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from drynpu.ops.call import Call


def as_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """A view. Packed sequences are one batch entry."""
    if "H" in layout:
        tensor = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads))
    letters = layout.replace("H", "ND").replace("T", "S")
    if "B" not in letters:
        tensor, letters = tensor[None], f"B{letters}"
    return tensor.permute([letters.index(letter) for letter in "BNSD"])


def shape_in(layout: str, batch: int, heads: int, length: int, width: int) -> list[int]:
    sizes = {"B": batch, "N": heads, "S": length, "T": length, "D": width, "H": heads * width}
    return [sizes[letter] for letter in layout]


def measure(call: Call, name: str, layout: str, heads: int, heads_name: str) -> tuple[int, int, int, int]:
    """Checks a tensor against its layout and head count, and gives its batch, heads, length and width."""
    shape = getattr(call, name).shape
    if len(shape) != len(layout):
        call.fail(f"{name} should be {len(layout)} dimensional for input_layout {layout}, but got shape {list(shape)}")
    sizes = dict(zip(layout.replace("T", "S"), shape, strict=True))
    if sizes["H"] % heads if "H" in sizes else sizes["N"] != heads:
        call.fail(f"{name} of shape {list(shape)} in input_layout {layout} does not have {heads_name}={heads} heads")
    return sizes.get("B", 1), heads, sizes["S"], sizes["H"] // heads if "H" in sizes else sizes["D"]


def spans(call: Call, name: str, ends: Sequence[int], tokens: int) -> list[slice]:
    """Packed sequences from their running totals. Trailing zeros stand for sequences that are left out."""
    ends = list(ends)
    used = max((index + 1 for index, end in enumerate(ends) if end), default=0)
    bounds = [0, *ends[:used], *[ends[used - 1]] * (len(ends) - used)]
    if bounds != sorted(bounds) or bounds[-1] > tokens:
        call.fail(f"{name} must be running totals of the lengths, up to {tokens}, but got {ends}")
    return [slice(start, stop) for start, stop in pairwise(bounds)]
