"""Sorting tokens by expert, and merging them back. `sorted_indices[token * k + choice]` is that copy's row."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from drynpu.ops.blocks import BLOCK_ELEMENTS, blocks, slices
from drynpu.ops.call import FLOATS, INDICES, Call, Out, like
from drynpu.ops.registry import Backward, operator


def inverse(order: Tensor) -> Tensor:
    positions = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(positions).scatter_(0, order, positions)


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, and zeros where the index is outside: that copy was dropped."""
    dropped = (index < 0) | (index >= len(rows))
    if not dropped.any():
        return rows.index_select(0, index)
    if len(rows) == 0:
        return rows.new_zeros(len(index), *rows.shape[1:])
    taken = rows.index_select(0, index.masked_fill(dropped, 0))
    return taken.index_fill_(0, dropped.nonzero()[:, 0], 0)


def _bag_sums(rows: Tensor, members: Tensor, bounds: Tensor, weights: Tensor | None) -> Tensor:
    """For each run of `members` between two bounds, the weighted sum of those rows: in order, and in float32."""
    if len(members) == 0 or rows.shape[1] == 0:
        return rows.new_zeros(len(bounds) - 1, rows.shape[1])
    rows = rows.detach().contiguous()
    if weights is None or rows.dtype == torch.float32:
        factors = None if weights is None else weights.detach().float().contiguous()
        return F.embedding_bag(members, rows, bounds, mode="sum", per_sample_weights=factors, include_last_offset=True)
    # embedding_bag takes no float32 weights for halves, and rounds a bfloat16 tie away from zero.
    out, ends = rows.new_empty(len(bounds) - 1, rows.shape[1]), bounds.tolist()
    for bags in slices(len(out), max(1, BLOCK_ELEMENTS // rows.shape[1])):
        own = slice(ends[bags.start], ends[bags.stop])
        taken = rows.index_select(0, members[own]).float()
        places = torch.arange(len(taken), device=rows.device)
        out[bags] = _bag_sums(taken, places, bounds[bags.start : bags.stop + 1] - own.start, weights[own])
    return out


def merge(rows: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the weighted sum of `rows[index[token]]`, without the copies that were dropped."""
    kept = (index >= 0) & (index < len(rows))
    bounds = F.pad(kept.sum(1).cumsum(0), (1, 0))
    return _bag_sums(rows, index[kept].long(), bounds, None if weights is None else weights[kept])


def _check_mode(call: Call) -> None:
    if call.padded_mode:
        call.refuse("padded_mode, which the card does not support either,")


def _plan_permute(call: Call) -> list[Out]:
    _check_mode(call)
    call.expect("tokens", (*FLOATS, torch.int8), ranks=(2,))
    call.expect("indices", INDICES, ranks=(1, 2))
    call.expect("indices", INDICES, (call.tokens.shape[0], *call.indices.shape[1:]))
    copies, wanted = call.indices.numel(), call.num_out_tokens or 0
    kept = min(wanted, copies) if wanted > 0 else max(0, copies + wanted)
    return [Out((kept, call.tokens.shape[1]), call.tokens.dtype), Out((copies,), torch.int32)]


def _choices(indices: Tensor) -> int:
    return 1 if indices.dim() == 1 else indices.shape[1]


def _permute_gradients(call: Call, grad: Tensor) -> dict[str, Tensor | None]:
    tokens = grad.new_empty(call.indices.shape[0], 0)  # only their number and dtype count, so they were not saved
    return {"tokens": torch.ops.npu.npu_moe_token_permute_grad(tokens, grad, call.indices, call.results[1])}


@operator(
    "npu_moe_token_permute",
    _plan_permute,
    backward=Backward(_permute_gradients, saves=("indices", 1)),
    limits="A stable sort. Refused: `padded_mode`",
)
def permute(call: Call) -> list[Tensor]:
    order = call.indices.flatten().argsort(stable=True)
    sources = order[: call.results[0].shape[0]] // max(1, _choices(call.indices))
    return [call.tokens.index_select(0, sources), inverse(order)]


def _plan_permute_grad(call: Call) -> list[Out]:
    _check_mode(call)
    if call.given("tokens"):
        call.tokens_size_0, call.tokens_dtype = call.tokens.shape[0], call.tokens.dtype
        call.num_topK = _choices(call.indices)
    call.expect("grad_permuted_tokens", FLOATS, ranks=(2,))
    call.expect("sorted_indices", INDICES, (call.tokens_size_0 * call.num_topK,))
    return [Out((call.tokens_size_0, call.grad_permuted_tokens.shape[1]), call.tokens_dtype)]


@operator("npu_moe_token_permute_grad_v2", _plan_permute_grad)
@operator("npu_moe_token_permute_grad", _plan_permute_grad)
def permute_grad(call: Call) -> Tensor:
    index = call.sorted_indices.reshape(call.tokens_size_0, call.num_topK)
    return merge(call.grad_permuted_tokens, index, None)


def _plan_unpermute(call: Call) -> list[Out]:
    _check_mode(call)
    call.expect("permuted_tokens", FLOATS, ranks=(2,))
    call.expect("probs", FLOATS, ranks=(2,))
    call.expect("sorted_indices", INDICES, ranks=(1,))
    call.index_shape = (call.sorted_indices.shape[0], 1) if call.probs is None else call.probs.shape
    call.expect("sorted_indices", INDICES, (call.index_shape[0] * call.index_shape[1],))
    return [Out((call.index_shape[0], call.permuted_tokens.shape[1]), call.permuted_tokens.dtype)]


def _unpermute_gradients(call: Call, grad: Tensor) -> dict[str, Tensor | None]:
    found = torch.ops.npu.npu_moe_token_unpermute_grad(call.permuted_tokens, grad, call.sorted_indices, call.probs)
    return dict(zip(("permuted_tokens", "probs"), found, strict=True))


@operator(
    "npu_moe_token_unpermute",
    _plan_unpermute,
    backward=Backward(_unpermute_gradients, saves=("permuted_tokens", "sorted_indices", "probs")),
    limits="An index outside `permuted_tokens` is a dropped copy, and adds nothing. Refused: `padded_mode`",
)
def unpermute(call: Call) -> Tensor:
    if call.probs is None:
        return take_rows(call.permuted_tokens, call.sorted_indices)
    index = call.sorted_indices.reshape(call.index_shape)
    return merge(call.permuted_tokens, index, call.probs)


def _plan_unpermute_grad(call: Call) -> list[Out]:
    call.expect("grad_unpermuted_tokens", FLOATS, _plan_unpermute(call)[0].shape)
    rows = call.permuted_tokens
    return [like(rows), Out([0], rows.dtype) if call.probs is None else like(call.probs)]


@operator("npu_moe_token_unpermute_grad", _plan_unpermute_grad)
def unpermute_grad(call: Call) -> list[Tensor]:
    rows, grad, probs = call.permuted_tokens, call.grad_unpermuted_tokens, call.probs
    targets, copies = call.sorted_indices.long().sort(stable=True)
    bounds = torch.searchsorted(targets, torch.arange(len(rows) + 1, device=call.device))
    copies = copies[int(bounds[0]) : int(bounds[-1])]
    weights = None if probs is None else probs.flatten()[copies]
    drows = _bag_sums(grad, copies // call.index_shape[1], bounds - bounds[0], weights)
    if probs is None:
        return [drows, rows.new_empty(0)]
    index, dprobs = call.sorted_indices.reshape(probs.shape), probs.new_empty(probs.shape)
    for block in blocks((*probs.shape, rows.shape[1]), whole=2):
        own = take_rows(rows, index[block].flatten()).view(*index[block].shape, rows.shape[1])
        dprobs[block] = own.float().mul_(grad[block].float()[:, None]).sum(2)
    return [drows, dprobs]
