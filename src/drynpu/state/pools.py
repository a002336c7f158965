"""Private memory pools: segments that only the pool's own requests use, and that `empty_cache` leaves."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from drynpu import core, missing
from drynpu.state.devices import DeviceLike, checked_index, device_count
from drynpu.state.lifecycle import _lazy_init
from drynpu.state.snapshots import Record, memory_snapshot

_numbers = itertools.count(1)


def new_pool_id() -> tuple[int, int]:
    return 0, next(_numbers)


def _close(number: int) -> None:
    for card in range(device_count()):
        core.native.close_pool(card, number)


class MemPool:
    def __init__(self, allocator: Any = None) -> None:
        if allocator is not None:
            missing.needs_hardware("MemPool(allocator=...)", "an allocator that calls the card's driver")
        _lazy_init()
        self._id = new_pool_id()
        self._users = 1
        for card in range(device_count()):
            core.native.open_pool(card, self._id[1])
        weakref.finalize(self, _close, self._id[1])

    @property
    def id(self) -> tuple[int, int]:
        return self._id

    def use_count(self) -> int:
        return self._users

    def snapshot(self) -> list[Record]:
        return [segment for segment in memory_snapshot() if segment["segment_pool_id"] == self.id]


@contextmanager
def use_mem_pool(pool: MemPool, device: DeviceLike = None) -> Iterator[None]:
    """Sends this thread's allocations on one card to `pool`."""
    card = checked_index(device)
    previous = core.native.exchange_pool(card, pool.id[1])
    pool._users += 1
    try:
        yield
    finally:
        pool._users -= 1
        core.native.exchange_pool(card, previous)
