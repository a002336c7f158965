"""Calls whose indices or shapes depend on values that the run does not have. Each names what it assumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from drynpu.shapes import notes
from drynpu.shapes.bridge import is_hollow, is_true, made_up, native, table, without_repeats

assumption = table("PrivateUse3")

_MOST_INDICES = 2**22  # that are worth computing: no router has more
_RULED_OUT = 1e4  # a score this bad was masked
_BALANCED = "chooses among hollow values, and is assumed to choose each equally often, as balanced routing does"
_SAMPLED = "samples from hollow probabilities, so its draws are assumed to be spread evenly, and to end no sequence"
_UNEVEN = "If it routes tokens, a router that favours some experts can need more memory."


def _trusted(indices: Tensor) -> Tensor:
    """What follows from an assumption that has been named is not named again."""
    native.vouch_for(indices, True)
    return indices


def _spread(scores: Tensor, count: int, dim: int, largest: bool = True) -> Tensor:
    """`count` indices along `dim`. Each row goes on where the last one ended, and masked entries come last.

    The first row starts in the middle, since a vocabulary has the tokens that end a sequence at either end.
    """
    rows = scores.movedim(dim, -1) if scores.ndim else scores.reshape(1)
    *batch, width = rows.shape
    total = math.prod(batch)
    if total * count > _MOST_INDICES or not width:
        indices = made_up(torch.empty(total, count, dtype=torch.int64), 0)
    else:
        starts = torch.arange(total).unsqueeze(1) * (count if count < width else 1) + width // 2
        indices = (starts + torch.arange(count if is_hollow(scores) else width)) % width
        if not is_hollow(scores):
            in_turn = rows.reshape(total, width).gather(1, indices).float()
            is_masked = _trusted(in_turn <= -_RULED_OUT if largest else in_turn >= _RULED_OUT)
            indices = indices.gather(1, is_masked.to(torch.uint8).argsort(dim=1, stable=True)[:, :count])
    indices = indices.reshape(*batch, count)
    return indices.movedim(-1, dim).contiguous() if scores.ndim else indices.reshape(())


def _choose(op: Any, scores: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    notes.assumed(op._schema.name, _BALANCED, _UNEVEN)
    indices = _spread(scores, count, dim, largest)
    return scores.gather(dim, indices), indices


def _has_scores(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 1


@assumption("topk")
def _topk(op: Any, self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not (_has_scores(self) and 0 <= k <= self.size(dim)):
        return op(self, k, dim, largest, sorted)
    return _choose(op, self, k, dim, largest)


@assumption("sort.stable")
def _sort(op: Any, self: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> Any:
    if not _has_scores(self):
        return op(self, stable=stable, dim=dim, descending=descending)
    return _choose(op, self, self.size(dim), dim, descending)


@assumption("max.dim", "min.dim")
def _extreme(op: Any, self: Tensor, dim: int, keepdim: bool = False) -> Any:
    if not _has_scores(self):
        return op(self, dim, keepdim)
    results = _choose(op, self, 1, dim, op._schema.name == "aten::max")
    return results if keepdim else tuple(result.squeeze(dim) for result in results)


@assumption("argmax", "argmin")
def _position_of_extreme(op: Any, self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if not _has_scores(self):
        return op(self, dim, keepdim)
    notes.assumed(op._schema.name, _BALANCED, _UNEVEN)
    indices = _spread(self.flatten() if dim is None else self, 1, dim or 0, op._schema.name == "aten::argmax")
    if dim is None:
        return indices.reshape([1] * self.ndim if keepdim else [])
    return indices if keepdim else indices.squeeze(dim)


@assumption("multinomial")
def _sample(op: Any, self: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Any:
    if self.ndim not in (1, 2) or count <= 0 or not (replacement or count <= self.size(-1)):
        return op(self, count, replacement, generator=generator)
    notes.assumed(op._schema.name, _SAMPLED)
    scores = self if is_hollow(self) else torch.where(self > 0, 0.0, -math.inf)
    distinct = _spread(scores, min(count, self.size(-1)), -1)
    return distinct[..., torch.arange(count) % distinct.size(-1)]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _count_selected(op: Any, mask: Tensor) -> int:
    """A mask that is made up and selects nothing is changed to select all, so that later calls agree with this one."""
    count = mask.numel() if is_hollow(mask) else int(mask.count_nonzero())
    if is_true(mask):
        return count
    if count in (0, mask.numel()):
        notes.assumed(op._schema.name, "selects by hollow values, and is assumed to select every element")
        made_up(without_repeats(mask, mask))
        return mask.numel()
    notes.assumed(op._schema.name, "selects by hollow values, and is assumed to select what their stand-ins do")
    return count


def _as_indices(op: Any, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For a hollow tensor, in which only the number of elements that each mask selects matters."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            expanded += [torch.zeros(1, dtype=torch.int64).expand(_count_selected(op, index))] * index.ndim
        else:
            expanded.append(index)
    return expanded


@assumption("nonzero")
def _nonzero(op: Any, self: Tensor) -> Any:
    tested = self if _is_mask(self) else self != 0
    count = _count_selected(op, tested)
    if not is_hollow(tested):
        return _trusted(op(tested))
    if count * self.ndim > _MOST_INDICES:
        return made_up(torch.empty(count, self.ndim, dtype=torch.int64), 0)
    return op(torch.ones((), dtype=torch.bool).expand(self.shape))


@assumption("masked_select")
def _masked_select(op: Any, self: Tensor, mask: Tensor) -> Any:
    size = torch.broadcast_tensors(self, mask)[0].numel()
    count = _count_selected(op, mask) * (size // max(mask.numel(), 1))
    return made_up(self.new_empty(count)) if is_hollow(self) or is_hollow(mask) else op(self, mask)


@assumption("index.Tensor")
def _index(op: Any, self: Tensor, indices: list[Tensor | None]) -> Any:
    masks = [index for index in indices if index is not None and _is_mask(index)]
    expanded = _as_indices(op, indices) if masks else indices
    return op(self, expanded if any(map(is_hollow, [self, *masks])) else indices)


@assumption("_index_put_impl_")
def _index_put(op: Any, self: Tensor, indices: list[Tensor | None], *args: Any) -> Any:
    return self if is_hollow(self) and self.is_floating_point() else op(self, indices, *args)


@assumption("histc")
def _histogram(op: Any, self: Tensor, bins: int = 100, *args: Any) -> Any:
    if not is_hollow(self) or bins <= 0:
        return op(self, bins, *args)
    notes.assumed(op._schema.name, "counts hollow values, which are assumed to be spread evenly", _UNEVEN)
    return ((torch.arange(bins).flip(0) + self.numel()) // bins).to(self.dtype)


@assumption("_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive")
def _unique(op: Any, self: Tensor, *args: Any) -> Any:
    if not self.is_floating_point():
        notes.assumed(
            op._schema.name, "depends on hollow values, and is assumed to find what it does in their stand-ins"
        )
        return op(self, *args)
    notes.assumed(op._schema.name, "compares hollow values, which are assumed to be all different")
    values, *others = op(torch.arange(self.numel()).reshape(self.shape), *args)
    return made_up(self.new_empty(values.shape)), *others


@assumption("bincount", "repeat_interleave.Tensor")
def _sized_by_integers(op: Any, self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not is_true(self):
        notes.assumed(op._schema.name, "is sized by hollow values, and is assumed to be by their stand-ins")
    # A copy with data, since the size is read from it.
    counts = torch.full(self.shape, int(self.flatten()[0]), dtype=self.dtype) if is_hollow(self) else self
    return op(counts, *args, **kwargs)
