"""What a recording holds. Times are nanoseconds since the epoch."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

OPERATOR, PYTHON, MSTX, GC = "cpu_op", "python_function", "mstx", "GC"  # the vendor's categories
FRAME_SEPARATOR = ";\r\n"
_FORMAT = 1


@dataclass
class Span:
    category: str
    track: str
    name: str
    start: int
    end: int
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class MemoryChange:
    """A block that a card's allocator gave out or, with a negative size, took back."""

    time: int
    card: int
    address: int
    size: int
    allocated: int
    reserved: int
    operator: str


@dataclass
class Events:
    pid: int
    spans: list[Span] = field(default_factory=list)
    memory: list[MemoryChange] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": _FORMAT, **vars(self)}, default=vars)

    @classmethod
    def from_json(cls, text: str) -> Events:
        data = json.loads(text)
        if data["format"] != _FORMAT:
            raise ValueError(f"it has format {data['format']}, and this drynpu reads {_FORMAT}")
        return cls(data["pid"], [Span(**span) for span in data["spans"]], [MemoryChange(**m) for m in data["memory"]])


def outermost_first(spans: list[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: (span.start, -span.end))
