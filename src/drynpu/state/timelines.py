"""Each card's memory over time, and the count of operators, for the report."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os

from drynpu import core
from drynpu.findings.record import on_change, recorder
from drynpu.state import parts

_physical_ids: list[int] = []
_timelines: dict[int, mmap.mmap | None] = {}  # the core writes to these
_counters: list[memoryview] = []  # and to the last of these, in a forked child too


def record(physical_ids: list[int]) -> None:
    _physical_ids[:] = physical_ids
    _follow_recorder()


def _follow_recorder() -> None:
    sink = recorder()
    for card, physical_id in enumerate(_physical_ids):
        memory = sink.timeline(physical_id, core.settings().memory) if sink else None
        core.native.keep_timeline(card, ctypes.addressof(ctypes.c_char.from_buffer(memory)) if memory else 0)
        _timelines[card] = memory
        parts.keep(card, physical_id)
    counter = sink.counter_of_calls("other_operators") if sink and _physical_ids else None
    _counters.extend([counter] if counter else [])
    if _physical_ids:
        core.native.count_operators_at(ctypes.addressof(ctypes.c_char.from_buffer(counter)) if counter else 0)


def _stop() -> None:
    for card in _timelines:
        core.native.keep_timeline(card, 0)


def _stop_counting() -> None:
    if _counters:
        core.native.count_operators_at(0)


on_change.append(_follow_recorder)
os.register_at_fork(after_in_child=_stop)  # they are the parent's
atexit.register(_stop_counting)
atexit.register(_stop)  # Python unmaps them as it ends, and C++ may free a tensor after that
