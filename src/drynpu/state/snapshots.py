"""The ledgers' segments and history, in the format of torch's memory snapshots."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from drynpu import compat, core
from drynpu.files import write_whole
from drynpu.state import streams
from drynpu.state.devices import DeviceLike, device_count
from drynpu.state.lifecycle import _lazy_init, is_initialized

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
        ("context", context, (None, "state", "alloc", "all")),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in choices:
            kind = RuntimeError if isinstance(value, str) else TypeError
            raise kind(f"expected {name} to be one of {choices}, but got {value!r}")
    if not isinstance(max_entries, int) or max_entries < 0:
        raise TypeError(f"max_entries is a count, not {max_entries!r}")
    _lazy_init()
    _record(context if enabled else None, min(max_entries, sys.maxsize) if enabled == "all" else 0)
    # Tensors are still freed when Python can no longer give a stack. Handlers registered later run first.
    atexit.unregister(_record)
    atexit.register(_record, None, sys.maxsize if enabled == "all" else 0)


def _record(context: str | None, max_entries: int) -> None:
    for card in range(device_count()):
        core.native.record_history(card, context, max_entries)


def _read(card: int) -> tuple[list[Record], list[Record]]:
    segment_rows, entry_rows, stack_rows = core.native.snapshot(card)
    stacks = [[{"filename": file, "line": line, "name": name} for file, line, name in stack] for stack in stack_rows]

    def segment(row: core.Record, blocks: list[core.Record]) -> Record:
        allocated = sum(block["size"] for block in blocks if block["requested_size"])
        return {
            "device": card,
            "address": blocks[0]["address"],
            "total_size": sum(block["size"] for block in blocks),
            "allocated_size": allocated,
            "active_size": allocated,
            "requested_size": sum(block["requested_size"] for block in blocks),
            "stream": streams.handle_of(card, row["stream"]),
            "segment_pool_id": (0, row["pool"]),
            "segment_type": "small" if row["small"] else "large",
            "is_expandable": bool(row["expandable"]),
            "frames": stacks[row["frames"]],
            "blocks": list(map(block, blocks)),
        }

    def block(row: core.Record) -> Record:
        return {
            **row,
            "state": "active_allocated" if row["requested_size"] else "inactive",
            "frames": stacks[row["frames"]],
        }

    def entry(action: str, row: core.Record) -> Record:
        return {
            "action": action,
            "device_free" if action == "oom" else "addr": row["address"],
            "size": row["size"],
            "stream": streams.handle_of(card, row["stream"]),
            "pool_id": (0, row["pool"]),
            "time_us": row["time_us"],
            "frames": stacks[row["frames"]],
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
