"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from drynpu.errors import say

_SECONDS_BETWEEN_LINES = 5


class Bar:
    def __init__(self, title: str, display: Progress) -> None:
        self._title, self._display = title, display
        self._task = display.add_task(title, total=None)
        self._last_line = time.monotonic()
        self._state = ""

    def __call__(self, done: int, total: int, doing: str = "") -> None:
        self._display.update(self._task, completed=done, total=total, description=f"{self._title} {doing}".strip())
        self._state = f"{done}/{total} {doing}".strip()
        self.beat()

    def beat(self) -> None:
        """Says again where the work stands, if a log has been silent for a while."""
        if self._display.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{self._title}: {self._state}")

    def counter(self, total: int) -> Callable[[], None]:
        counts = itertools.count(1)
        self(0, total)
        return lambda: self(next(counts), total)


@contextmanager
def progress_bar(title: str) -> Iterator[Bar]:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    if display.disable:
        yield Bar(title, display)
        return
    with display:
        yield Bar(title, display)
