"""Writes into a cache, in place. A negative index is padding, and writes nothing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from drynpu.ops.call import FLOATS, HALVES, INDICES, UP_TO_8D, Call, Out, like
from drynpu.ops.registry import operator

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32}  # torch cannot index into the unsigned ones
_CACHED = (*FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, *_SIGNED)
_PAIRS = (("key", "key_cache"), ("value", "value_cache"))


def write_rows(call: Call, name: str, target: Tensor, indices: Tensor, rows: Tensor) -> None:
    """`indices` is [count, depth]: for each of `rows`, a place along the first `depth` axes of `target`."""
    rows = rows.reshape(len(indices), *target.shape[indices.shape[1] :])
    wanted = (indices >= 0).all(1)
    if not wanted.all():
        indices, rows = indices[wanted], rows[wanted]
    for axis, places in enumerate(indices.unbind(1)):
        call.expect_within(name, places, 0, target.shape[axis])
    bits = _SIGNED.get(target.dtype, target.dtype)
    target.view(bits)[indices.long().unbind(1)] = rows.to(target.dtype).view(bits)


def write_slots(call: Call, name: str, pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """`pages` is [blocks, block_size, ...], and a slot counts tokens from the start of the first block."""
    blocks, size = pages.shape[:2]
    call.expect_within(name, slots[slots >= 0], 0, blocks * size)
    write_rows(call, name, pages, torch.stack([slots // size, slots % size], 1), rows)


def _pages(cache: Tensor, tiled: bool) -> Tensor:
    """A tiled cache is [blocks, tiles, block_size, tile], where the tiles may be split by head."""
    return cache.movedim(-2, 1) if tiled else cache


def _check_tokens(call: Call, slots_name: str, dtypes: tuple[torch.dtype, ...]) -> None:
    for name, cache in _PAIRS:
        call.expect(name, dtypes, ranks=(3,))
        call.expect(cache, (getattr(call, name).dtype,), ranks=(4, 5))
    call.require(call.key.shape[:2] == call.value.shape[:2], "key and value must have the same tokens and heads")
    call.expect(slots_name, INDICES, call.key.shape[:1])


def _fits(call: Call, tiled: bool) -> bool:
    for name, cache in _PAIRS:
        row, room = getattr(call, name).shape[1:], _pages(getattr(call, cache), tiled).shape[2:]
        if math.prod(row) != math.prod(room) if tiled else row != room:
            return False
    return True


def _write_tokens(call: Call, slots_name: str, caches: list[Tensor]) -> list[Tensor]:
    for (name, _), cache in zip(_PAIRS, caches, strict=True):
        write_slots(call, slots_name, _pages(cache, call.tiled), getattr(call, slots_name), getattr(call, name))
    return caches


def _plan_paged(call: Call) -> list[Out]:
    call.refuse_given("compress_lens", "compress_seq_offsets", "seq_lens")
    call.one_of("cache_mode", ("PA_NZ", "Norm"))
    _check_tokens(call, "slot_mapping", _CACHED)
    call.expect("value", (call.key.dtype,))
    call.tiled = call.cache_mode == "PA_NZ"
    call.require(
        _fits(call, call.tiled),
        "key_cache and value_cache must be [blocks, N * D / tile, block_size, tile] for cache_mode 'PA_NZ', the "
        "default, and [blocks, block_size, N, D] for 'Norm'",
    )
    return []


@operator(
    "npu_scatter_pa_kv_cache",
    _plan_paged,
    limits="In place. `cache_mode` is `PA_NZ` unless you say `Norm`. Refused: compressed sequences",
)
def scatter_pa_kv_cache(call: Call) -> list[Tensor]:
    _write_tokens(call, "slot_mapping", [call.key_cache, call.value_cache])
    return []


@operator(
    "npu_scatter_pa_kv_cache_functional",
    lambda call: [*_plan_paged(call), like(call.key_cache), like(call.value_cache)],
)
def scatter_pa_kv_cache_functional(call: Call) -> list[Tensor]:
    return _write_tokens(call, "slot_mapping", [call.key_cache.clone(), call.value_cache.clone()])


def _plan_reshape_and_cache(call: Call) -> list[Out]:
    _check_tokens(call, "slot_indices", (*HALVES, torch.int8))
    call.expect_index("slot_indices", torch.int32)
    call.tiled = not _fits(call, tiled=False)  # the card asks the storage format, which a traced tensor lacks
    call.require(
        _fits(call, call.tiled),
        "key_cache and value_cache must be [blocks, block_size, N, D], or [blocks, N * D / tile, block_size, tile]",
    )
    return []


@operator("_npu_reshape_and_cache", _plan_reshape_and_cache, limits="In place. The caches are plain, or in NZ tiles")
def reshape_and_cache(call: Call) -> list[Tensor]:
    _write_tokens(call, "slot_indices", [call.key_cache, call.value_cache])
    return []


def _plan_scatter_nd(call: Call) -> list[Out]:
    target = call.self
    call.expect("self", (*FLOATS, torch.bool, torch.int8, torch.int64), ranks=UP_TO_8D)
    call.expect("indices", INDICES, ranks=range(2, 9))
    *count, depth = call.indices.shape
    call.require(0 < depth <= target.dim(), f"the last dimension of indices must be 1 to {target.dim()}, not {depth}")
    call.expect("updates", (target.dtype,), (*count, *target.shape[depth:]))
    return [like(target)]


def _scatter_nd(call: Call, target: Tensor) -> Tensor:
    write_rows(call, "indices", target, call.indices.flatten(0, -2), call.updates)
    return target


@operator("npu_scatter_nd_update", _plan_scatter_nd, limits="A negative index writes nothing")
def scatter_nd_update(call: Call) -> Tensor:
    return _scatter_nd(call, call.self.clone())


@operator("npu_scatter_nd_update_", lambda call: _plan_scatter_nd(call) and [call.self], limits="In place")
def scatter_nd_update_(call: Call) -> Tensor:
    return _scatter_nd(call, call.self)
