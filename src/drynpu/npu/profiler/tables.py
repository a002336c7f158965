"""Events as the vendor's CSV files, and as folded stacks."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator

from drynpu.npu.profiler.events import FRAME_SEPARATOR, OPERATOR, Events, MemoryChange, Span, outermost_first

_Row = dict[str, object]
_DEVICE_TIMES = [f"Device {kind} Duration{core}(us)" for core in ("", " With AICore") for kind in ("Self", "Total")]


def csv_files(events: Events) -> dict[str, str]:
    """By name. A table with no row is left out."""
    tables = {
        "operator_details.csv": list(_operator_details(events)),
        "memory_record.csv": [_memory_record(change) for change in events.memory],
        "operator_memory.csv": [_operator_memory(*block) for block in _blocks(events.memory)],
    }
    return {name: _csv(rows) for name, rows in tables.items() if rows}


def folded_stacks(events: Events) -> str:
    """For flame graphs: each operator's callers, outermost first, and its own microseconds."""
    return "".join(
        f"{';'.join(reversed(stack.split(FRAME_SEPARATOR)))} {own_time // 1000}\n"
        for span, own_time in _own_times(events)
        if (stack := span.args.get("Call stack")) and own_time >= 1000
    )


def _own_times(events: Events) -> Iterable[tuple[Span, int]]:
    spans = outermost_first([span for span in events.spans if span.category == OPERATOR])
    own = [span.end - span.start for span in spans]
    open_spans: dict[str, list[int]] = defaultdict(list)
    for index, span in enumerate(spans):
        outer = open_spans[span.track]
        while outer and spans[outer[-1]].end < span.end:
            outer.pop()
        if outer:
            own[outer[-1]] = max(0, own[outer[-1]] - (span.end - span.start))
        outer.append(index)
    return zip(spans, own, strict=True)


def _operator_details(events: Events) -> Iterator[_Row]:
    for span, own_time in _own_times(events):
        if not span.name.startswith("ProfilerStep#"):
            yield {
                "Name": _as_text(span.name),
                "Input Shapes": span.args.get("Input Dims", ""),
                "Call Stack": _as_text(span.args.get("Call stack", "")),
                "Host Self Duration(us)": _microseconds(own_time),
                "Host Total Duration(us)": _microseconds(span.end - span.start),
                **dict.fromkeys(_DEVICE_TIMES, 0),  # as the vendor writes for an operator that launched no kernel
            }


def _memory_record(change: MemoryChange) -> _Row:
    return {"Component": "PTA", "Timestamp(us)": _microseconds(change.time), **_totals("", change), **_place(change)}


def _blocks(changes: list[MemoryChange]) -> list[list[MemoryChange | None]]:
    """When each block was taken and freed; None for what happened outside the recording."""
    blocks: list[list[MemoryChange | None]] = []
    live: dict[int, list[MemoryChange | None]] = {}
    for change in changes:
        if change.size > 0:
            blocks.append([change, None])
            live[change.address] = blocks[-1]
        elif change.address in live:
            live.pop(change.address)[1] = change
        else:
            blocks.append([None, change])
    return blocks


def _operator_memory(taken: MemoryChange | None, freed: MemoryChange | None) -> _Row:
    known = taken or freed
    assert known
    return {
        "Name": _as_text(taken.operator) if taken else "",
        "Size(KB)": abs(known.size) / 1024,
        "Allocation Time(us)": taken and _microseconds(taken.time),
        **dict.fromkeys(("Release Time(us)", "Active Release Time(us)"), freed and _microseconds(freed.time)),
        **dict.fromkeys(
            ("Duration(us)", "Active Duration(us)"), _microseconds(freed.time - taken.time) if taken and freed else None
        ),
        **_totals("Allocation ", taken),
        **_totals("Release ", freed),
        **_place(known),
    }


def _totals(prefix: str, change: MemoryChange | None) -> _Row:
    """No stream is ever behind, so a block is active exactly while it is allocated."""
    allocated, reserved = (change.allocated / 2**20, change.reserved / 2**20) if change else (None, None)
    sizes = {"Allocated": allocated, "Reserved": reserved, "Active": allocated}
    return {f"{prefix}Total {kind}(MB)": size for kind, size in sizes.items()}


def _place(change: MemoryChange) -> _Row:
    return {"Stream Ptr": None, "Device Type": f"NPU:{change.card}"}


def _microseconds(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03}"


def _as_text(cell: str) -> str:
    """Or a spreadsheet would take it for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _csv(rows: list[_Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
