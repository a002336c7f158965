"""The ledgers' segments and history, in the format of torch's memory snapshots."""

from __future__ import annotations

import atexit
import ctypes
import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from drynpu import compat
from drynpu.device import core
from drynpu.device.runtime import streams
from drynpu.device.runtime.devices import DeviceLike, device_count
from drynpu.device.runtime.lifecycle import _lazy_init, is_initialized
from drynpu.files import write_whole

_CONTEXTS = (None, "state", "alloc", "all")  # in the order of native/history.h

Record = dict[str, Any]


def _record_memory_history(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: DeviceLike = None,
) -> None:
    """As on the card, it applies to every card. Stacks are Python's: C++ frames would be the simulator's."""
    for name, value, choices in (
        ("state", enabled, ("state", "all", None)),
        ("context", context, _CONTEXTS),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in choices:
            kind = RuntimeError if isinstance(value, str) else TypeError
            raise kind(f"expected {name} to be one of {choices}, but got {value!r}")
    if not isinstance(max_entries, int) or max_entries < 0:
        raise TypeError(f"max_entries is a count, not {max_entries!r}")
    _lazy_init()
    _record(_CONTEXTS.index(context) if enabled else 0, min(max_entries, sys.maxsize) if enabled == "all" else 0)
    # Tensors are still freed when Python can no longer give a stack. Handlers registered later run first.
    atexit.unregister(_record)
    atexit.register(_record, 0, sys.maxsize if enabled == "all" else 0)


def _record(context: int, max_entries: int) -> None:
    for card in range(device_count()):
        core.call("record_history", card, context, max_entries)


def _read(card: int) -> tuple[list[Record], list[Record]]:
    """The rows are those of native/snapshot.h."""
    text = os.fsdecode(ctypes.string_at(*core.ask("snapshot", card)))
    segment_rows, entry_rows, frame_rows, stack_rows = json.loads(text, strict=False)
    frames = [{"filename": filename, "line": line, "name": name} for filename, line, name in frame_rows]
    stacks = [[frames[number] for number in stack] for stack in stack_rows] + [[]]  # -1 is no stack

    def segment(stream: int, pool: int, small: int, expandable: int, stack: int, rows: list[list[int]]) -> Record:
        blocks = [block(*row) for row in rows]
        allocated = sum(block["size"] for block in blocks if block["state"] != "inactive")
        return {
            "device": card,
            "address": blocks[0]["address"],
            "total_size": sum(block["size"] for block in blocks),
            "allocated_size": allocated,
            "active_size": allocated,
            "requested_size": sum(block["requested_size"] for block in blocks),
            "stream": streams.handle_of(card, stream),
            "segment_pool_id": (0, pool),
            "segment_type": "small" if small else "large",
            "is_expandable": bool(expandable),
            "frames": stacks[stack],
            "blocks": blocks,
        }

    def block(address: int, size: int, requested: int, in_use: int, stack: int) -> Record:
        state = "active_allocated" if in_use else "inactive"
        return {"address": address, "size": size, "requested_size": requested, "state": state, "frames": stacks[stack]}

    def entry(action: str, address: int, size: int, stream: int, pool: int, time_us: int, stack: int) -> Record:
        return {
            "action": action,
            "device_free" if action == "oom" else "addr": address,
            "size": size,
            "stream": streams.handle_of(card, stream),
            "pool_id": (0, pool),
            "time_us": time_us,
            "frames": stacks[stack],
        }

    segments = sorted((segment(*row) for row in segment_rows), key=lambda segment: segment["address"])
    return segments, [entry(*row) for row in entry_rows]


def _snapshot(device: DeviceLike = None, augment_with_fx_traces: bool = False) -> Record:
    """As on the card, it covers every card."""
    cards = [_read(card) for card in range(device_count() if is_initialized() else 0)]
    snapshot = {
        "segments": [segment for segments, _ in cards for segment in segments],
        "device_traces": [entries for _, entries in cards],
    }
    return compat.with_fx_traces(snapshot) if augment_with_fx_traces else snapshot


def memory_snapshot() -> list[Record]:
    return list(_snapshot()["segments"])


def _dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    data = pickle.dumps(_snapshot(augment_with_fx_traces=augment_with_fx_traces), protocol=4)  # the viewer's
    write_whole(Path(filename), data)
