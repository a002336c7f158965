"""Softmax attention and its backward, a block of query rows at a time, so that memory is linear in the length.

Tensors are [batch, heads, length, width] views, and arithmetic is float32. A row's blocks depend on its own
sequence alone, never on how many share the call.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from drynpu.ops.attention.masks import Window
from drynpu.ops.blocks import slices
from drynpu.ops.dropout import read_bits

_ROWS = 128
_BLOCK_SCORES = 2**20
# Finite, so that a row with no visible key gives no NaN. Such a row's result is zero.
HIDDEN = torch.finfo(torch.float32).min


class Dropout(NamedTuple):
    mask: Tensor
    first_bit: int
    keep_prob: float


class Block(NamedTuple):
    batch: slice
    heads: slice
    rows: slice
    keys: slice

    def within(self, tensor: Tensor) -> Tensor:
        """The part of a tensor that broadcasts to the scores."""
        return tensor[tuple(part if size > 1 else slice(None) for part, size in zip(self, tensor.shape, strict=True))]


class Attention(NamedTuple):
    """softmax(scale * query @ key.T + bias_scale * bias) @ value, over sequences of one length."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: Window
    mask: Tensor | None = None  # non-zero hides a key
    bias: Tensor | None = None
    bias_scale: float = 1.0
    compressed_bias: bool = False  # ALiBi, of which only the last rows are given
    sink: Tensor | None = None  # one more logit a head, which has no value
    dropout: Dropout | None = None

    def forward(self, out: Tensor, peak: Tensor | None = None, total: Tensor | None = None) -> None:
        """Fills the rows that see a key: their result, largest score, and sum of exp(score - largest)."""
        for batch, heads, kv_heads in self._groups():
            keys, values = (tensor[batch, kv_heads].float().contiguous() for tensor in (self.key, self.value))
            for block in self._blocks(batch, heads):
                scores = self._scores(block, self.query[block[:3]].float() * self.scale, keys[:, :, block.keys])
                # Not softmax: at level 3 these steps are also blind to padding, and to decoding a row alone.
                largest = scores.amax(-1, keepdim=True)
                weights = _exp(scores.sub_(largest))
                sums = weights.sum(-1, keepdim=True)
                if self.dropout:
                    weights *= self._kept(block, self.dropout)
                result = _per_group(weights, values[:, :, block.keys]).div_(sums)
                if self.mask is not None or self.window.hides_rows(block.rows, self.key.shape[2]):
                    blind = largest <= HIDDEN / 2
                    result.masked_fill_(blind, 0)
                    sums.masked_fill_(blind, 1)
                if self.sink is not None:
                    sink = self.sink[heads, None, None]
                    joint = torch.maximum(largest, sink)
                    share = sums * (largest - joint).exp()
                    largest, sums = joint, share + (sink - joint).exp()
                    result *= share / sums
                out[block[:3]] = result
                if peak is not None and total is not None:
                    peak[block[:3]], total[block[:3]] = largest, sums

    def backward(self, dout: Tensor, out: Tensor, peak: Tensor, total: Tensor, into: Gradients) -> None:
        """Uses the statistics as given, as the card does: ring attention passes those of the whole sequence."""
        for batch, heads, kv_heads in self._groups():
            keys, values = (tensor[batch, kv_heads].float().contiguous() for tensor in (self.key, self.value))
            dkeys, dvalues = torch.zeros_like(keys), torch.zeros_like(values)
            for block in self._blocks(batch, heads):
                rows, key, value = block[:3], keys[:, :, block.keys], values[:, :, block.keys]
                query, largest = self.query[rows].float() * self.scale, peak[rows]
                # Dividing the gradient by the sum spares dividing the much larger weights.
                grad = (dout[rows].float() / total[rows]).masked_fill_(largest <= HIDDEN / 2, 0)
                along = (grad * out[rows]).sum(-1, keepdim=True)
                weights = dropped = _exp(self._scores(block, query, key).sub_(largest))
                dscores = _per_group(grad, value.mT)
                if self.dropout:
                    kept = self._kept(block, self.dropout)
                    dropped, dscores = weights * kept, dscores.mul_(kept)
                dscores.sub_(along).mul_(weights)
                into.query[rows] = _per_group(dscores, key).mul_(self.scale)
                dkeys[:, :, block.keys].add_(_stacked(dscores, key).mT @ _stacked(query, key))
                dvalues[:, :, block.keys].add_(_stacked(dropped, key).mT @ _stacked(grad, key))
                if into.bias is not None:
                    self._add_to_bias(block, dscores * self.bias_scale, into.bias)
                if into.sink is not None and self.sink is not None:
                    into.sink[heads].sub_(((self.sink[heads, None, None] - largest).exp() * along).sum((0, 2, 3)))
            into.key[batch, kv_heads], into.value[batch, kv_heads] = dkeys, dvalues

    def _groups(self) -> Iterator[tuple[slice, slice, slice]]:
        """Batch entries, query heads and their key heads: as many as keep a block's scores in cache."""
        (batch, heads, rows, _), (_, kv_heads, keys, _) = self.query.shape, self.key.shape
        if not (heads and rows and keys):
            return
        share = heads // kv_heads
        fitting = max(1, _BLOCK_SCORES // (share * min(rows, _ROWS) * keys))
        for entries in slices(batch, max(1, fitting // kv_heads)):
            for part in slices(kv_heads, fitting):
                yield entries, slice(part.start * share, part.stop * share), part

    def _blocks(self, batch: slice, heads: slice) -> Iterator[Block]:
        for rows in slices(self.query.shape[2], _ROWS):
            keys = self.window.keys_of(rows, self.key.shape[2])
            if keys.stop > keys.start:
                yield Block(batch, heads, rows, keys)

    def _scores(self, block: Block, query: Tensor, key: Tensor) -> Tensor:
        scores = _per_group(query, key.mT)
        if self.bias is not None and self.compressed_bias:
            table = block._replace(rows=slice(None), keys=slice(None)).within(self.bias).flatten(2)
            scores.add_(table[:, :, _alibi_index(block, self.bias)], alpha=self.bias_scale)
        elif self.bias is not None:
            scores.add_(block.within(self.bias), alpha=self.bias_scale)
        edge = block.keys if self.mask is not None else self.window.edge_of(block.rows, block.keys)
        hidden = self.window.hidden(block.rows, edge, scores.device)
        if self.mask is not None:
            masked = block.within(self.mask).bool()
            hidden = masked if hidden is None else masked | hidden
        if hidden is not None:  # adding is several times quicker than masked_fill_
            first = block.keys.start
            scores[..., edge.start - first : edge.stop - first].add_(hidden.view(torch.uint8).float(), alpha=HIDDEN)
        return scores

    def _add_to_bias(self, block: Block, dscores: Tensor, dbias: Tensor) -> None:
        if self.compressed_bias:
            table = block._replace(rows=slice(None), keys=slice(None)).within(dbias).flatten(2)
            terms = dscores.flatten(2)
            table.index_add_(
                2, _alibi_index(block, dbias).flatten(), terms.sum_to_size(*table.shape[:2], terms.shape[2])
            )
        else:
            part = block.within(dbias)
            part += dscores.sum_to_size(part.shape)

    def _kept(self, block: Block, dropout: Dropout) -> Tensor:
        (_, heads, rows, _), keys = self.query.shape, self.key.shape[2]
        entries, own_heads, own_rows = (range(part.start, part.stop) for part in block[:3])
        starts = (((entry * heads + head) * rows + own_rows[0]) * keys for entry in entries for head in own_heads)
        bits = torch.stack([read_bits(dropout.mask, dropout.first_bit + at, len(own_rows) * keys) for at in starts])
        return bits.view(len(entries), len(own_heads), -1, keys)[..., block.keys].float().div_(dropout.keep_prob)


class Gradients(NamedTuple):
    """Zeroed views for a backward to fill. Those of the bias and the sink are float32, and are added to."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sink: Tensor | None


def _exp(values: Tensor) -> Tensor:
    """In place. torch's own exp is up to ten times slower on hidden scores, where it underflows."""
    return values.mul_(math.log2(math.e)).exp2_()


def _stacked(rows: Tensor, per_key_head: Tensor) -> Tensor:
    """The rows of all query heads that share a key head, one under the other."""
    return rows.reshape(*per_key_head.shape[:2], -1, rows.shape[3])


def _per_group(rows: Tensor, per_key_head: Tensor) -> Tensor:
    return (_stacked(rows, per_key_head) @ per_key_head).view(*rows.shape[:3], per_key_head.shape[3])


def _alibi_index(block: Block, table: Tensor) -> Tensor:
    """Where each score's bias is in the flattened table. A row above the table is its first row, shifted."""
    height, width = table.shape[2:]
    rows = torch.arange(block.rows.start, block.rows.stop, device=table.device)[:, None] - (width - height)
    keys = torch.arange(block.keys.start, block.keys.stop, device=table.device)
    return rows.clamp(min=0) * width + (keys - rows.clamp(max=0)).clamp(max=width - 1)
