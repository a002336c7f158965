"""Statistics of pinned host memory."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from drynpu.device import core
from drynpu.device.runtime.memory import STAT_FIELDS, flatten

# In the order that native/api.cpp writes them.
_STATS = ("allocations", "allocated_bytes", "active_requests", "active_bytes")


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    values = iter(core.ask("pinned_stats", count=len(_STATS) * len(STAT_FIELDS)))
    stats: dict[str, Any] = {name: {field: next(values) for field in STAT_FIELDS} for name in _STATS}
    for action, field in (("alloc", "allocated"), ("free", "freed")):
        stats[f"num_host_{action}"] = count = stats["allocations"][field]
        # These time the card's driver, which is not called.
        stats[f"host_{action}_time"] = {"count": count, "total": 0, "max": 0, "min": 0, "avg": 0}
    return stats


def host_memory_stats() -> OrderedDict[str, int]:
    return flatten(host_memory_stats_as_nested_dict())


def host_empty_cache() -> None:
    core.call("empty_pinned_cache")


def reset_accumulated_host_memory_stats() -> None:
    core.call("reset_pinned_totals")


def reset_peak_host_memory_stats() -> None:
    core.call("reset_pinned_peaks")
