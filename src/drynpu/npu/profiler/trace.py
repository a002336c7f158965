"""Events as a Chrome trace: a JSON array, like the vendor's."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from drynpu.npu.profiler.events import Events, Span, outermost_first
from drynpu.npu.profiler.messages import HOST_TIME


def chrome_trace(events: Events) -> str:
    threads: dict[str, int] = {}
    timed: list[dict[str, Any]] = []
    for lane, span in _in_lanes(events.spans):
        # Whole microseconds: a float cannot hold the epoch's nanoseconds, and rounding would unnest the spans.
        start, end = span.start // 1000, span.end // 1000
        kind = {"ph": "X", "dur": end - start} if span.end > span.start else {"ph": "i", "s": "t"}
        tid = threads.setdefault(lane, len(threads) + 1)
        timed.append({**kind, "name": span.name, "cat": span.category, "tid": tid, "ts": start, "args": span.args})
    for change in events.memory:
        name, sizes = f"npu:{change.card} memory (bytes)", {"allocated": change.allocated, "reserved": change.reserved}
        timed.append({"ph": "C", "name": name, "tid": 0, "ts": change.time // 1000, "args": sizes})
    names = [
        {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": f"Python ({HOST_TIME})"}},
        {"ph": "M", "name": "process_labels", "tid": 0, "args": {"labels": "CPU"}},
        *({"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": lane}} for lane, tid in threads.items()),
    ]
    return json.dumps([{**event, "pid": events.pid} for event in (*names, *timed)])


def _in_lanes(spans: list[Span]) -> Iterator[tuple[str, Span]]:
    """Viewers drop a span that overlaps another without nesting, so that one moves to a further lane of its track."""
    open_ends: dict[str, list[list[int]]] = defaultdict(list)
    for span in outermost_first(spans):
        lanes = open_ends[span.track]
        for ends in lanes:
            while ends and ends[-1] <= span.start:
                ends.pop()
        index = next((index for index, ends in enumerate(lanes) if not ends or span.end <= ends[-1]), len(lanes))
        if index == len(lanes):
            lanes.append([])
        lanes[index].append(span.end)
        yield (f"{span.track} ({index + 1})" if index else span.track), span
