"""Marks and ranges of the user's own. They cost next to nothing until a profile with `mstx=True` listens."""

from __future__ import annotations

import itertools
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from drynpu.npu.profiler.messages import warn_once
from drynpu.state.streams import Stream

_range_ids = itertools.count(1)


class Listener:
    """Keeps the ranges of one recording. A mark is a range of no length."""

    current: Listener | None = None

    def __init__(self, enabled: bool, wants_domain: Callable[[str], bool]) -> None:
        self._enabled, self._wants_domain = enabled, wants_domain
        self.ranges: dict[int, dict[str, Any]] = {}
        self._pushed: dict[tuple[int, str], list[int]] = defaultdict(list)

    def start(self, message: str, stream: Stream | None, domain: str, *, is_mark: bool = False) -> int:
        if not self._enabled:
            warn_once("mstx is recorded only with ProfilerActivity.NPU and _ExperimentalConfig(mstx=True).")
        if not (self._enabled and self._wants_domain(domain)):
            return 0
        range_id, now = next(_range_ids), time.time_ns()
        args = {"domain": domain, **({"stream": stream.stream_id} if stream else {})}
        self.ranges[range_id] = {"name": message, "start": now, "args": args, **({"end": now} if is_mark else {})}
        return range_id

    def end(self, range_id: int) -> None:
        if range_id in self.ranges:
            self.ranges[range_id].setdefault("end", time.time_ns())

    def pushed(self, domain: str) -> list[int]:
        return self._pushed[threading.get_ident(), domain]


def _listener(function: str, stream: object = None, **texts: object) -> Listener | None:
    """As on the card, a bad argument gets a warning and the call is dropped."""
    if torch.compiler.is_compiling():
        return None
    invalid = [name for name, text in texts.items() if not (text and isinstance(text, str))]
    if stream and not isinstance(stream, Stream):
        invalid.append("stream")
    if invalid:
        warnings.warn(f"Invalid {invalid[0]} for mstx.{function}, so the call is dropped.", stacklevel=3)
    return None if invalid else Listener.current


class annotate:
    """A range around a `with` block, or around each call of a function."""

    def __init__(self, message: str = "", stream: Stream | None = None, domain: str = "default") -> None:
        self.message, self.stream, self.domain = message, stream, domain
        self.range_id: int | None = None

    def __enter__(self) -> annotate:
        self.range_id = mstx.range_start(self.message, self.stream, self.domain)
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        if self.range_id is not None:
            mstx.range_end(self.range_id, self.domain)
        self.range_id = None

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(func)
        def in_range(*args: Any, **kwargs: Any) -> Any:
            with annotate(self.message or func.__name__, self.stream, self.domain):
                return func(*args, **kwargs)

        return in_range


class mstx:
    annotate = annotate

    @staticmethod
    def mark(message: str, stream: Stream | None = None, domain: str = "default") -> None:
        if listener := _listener("mark", stream, message=message, domain=domain):
            listener.start(message, stream, domain, is_mark=True)

    @staticmethod
    def range_start(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        """The range's id, or 0 if it is not recorded."""
        listener = _listener("range_start", stream, message=message, domain=domain)
        return listener.start(message, stream, domain) if listener else 0

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not isinstance(range_id, int):
            warnings.warn("Invalid range_id for mstx.range_end: pass what range_start returned.", stacklevel=2)
        elif listener := _listener("range_end", domain=domain):
            listener.end(range_id)

    @staticmethod
    def range_push(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        """The range's depth in its thread and domain, or -1 if it is not recorded."""
        listener = _listener("range_push", stream, message=message, domain=domain)
        if not (listener and (range_id := listener.start(message, stream, domain))):
            return -1
        listener.pushed(domain).append(range_id)
        return len(listener.pushed(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """The depth of the range that it ends, or -1 if there is none."""
        listener = _listener("range_pop", domain=domain)
        if not (listener and listener.pushed(domain)):
            return -1
        listener.end(listener.pushed(domain).pop())
        return len(listener.pushed(domain))

    @staticmethod
    def mstx_range(
        message: str, stream: Stream | None = None, domain: str = "default"
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return annotate(message, stream, domain).__call__
