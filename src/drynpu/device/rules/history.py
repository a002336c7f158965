"""Each card's memory over time, for the report."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os

from drynpu.device import core
from drynpu.findings.record import recorder

_timelines: dict[int, mmap.mmap] = {}  # the core writes to these


def record(physical_ids: list[int]) -> None:
    if sink := recorder():
        for card, physical_id in enumerate(physical_ids):
            _timelines[card] = sink.timeline(physical_id, core.settings().memory)
            core.call("keep_timeline", card, ctypes.addressof(ctypes.c_char.from_buffer(_timelines[card])))


def _stop() -> None:
    for card in _timelines:
        core.call("keep_timeline", card, 0)


os.register_at_fork(after_in_child=_stop)  # they are the parent's
atexit.register(_stop)  # Python unmaps them as it ends, and C++ may free a tensor after that
