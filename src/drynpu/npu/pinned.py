"""Statistics of pinned host memory."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from drynpu import core
from drynpu.npu.memory import nested


def host_memory_stats() -> OrderedDict[str, int]:
    stats = core.native.pinned_stats()
    for action, field in (("alloc", "allocated"), ("free", "freed")):
        stats[f"num_host_{action}"] = stats[f"host_{action}_time.count"] = stats[f"allocations.{field}"]
        # These time the card's driver, which is not called.
        stats |= {f"host_{action}_time.{name}": 0 for name in ("total", "max", "min", "avg")}
    return OrderedDict(sorted(stats.items()))


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    return nested(host_memory_stats())


def host_empty_cache() -> None:
    core.native.empty_pinned_cache()


def reset_accumulated_host_memory_stats() -> None:
    core.native.reset_pinned_totals()


def reset_peak_host_memory_stats() -> None:
    core.native.reset_pinned_peaks()
