"""Binding the calling thread to some of the host's cores."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

_before = threading.local()


def set_thread_affinity(core_range: list[int] | list[list[int]] | None = None) -> None:
    """Takes `[first, last]`, or a list of those. Cores that this host lacks are left out: the card's has many more."""
    if core_range is None:
        return reset_thread_affinity()
    cores = _cores(core_range)
    if sys.platform == "linux":
        allowed = vars(_before).setdefault("cores", os.sched_getaffinity(0))
        os.sched_setaffinity(0, {core for core in allowed if any(core in span for span in cores)} or allowed)


def reset_thread_affinity() -> None:
    if sys.platform == "linux" and hasattr(_before, "cores"):
        os.sched_setaffinity(0, vars(_before).pop("cores"))


def _cores(core_range: Any) -> list[range]:
    is_nested = isinstance(core_range, list) and core_range and isinstance(core_range[0], list)
    spans = []
    for pair in core_range if is_nested else [core_range]:
        match pair:
            case list([int(first), int(last)]) if 0 <= first <= last:
                spans.append(range(first, last + 1))
            case _:
                raise ValueError(f"Invalid core range: {core_range}. Give [first, last], or a list of those.")
    return spans
