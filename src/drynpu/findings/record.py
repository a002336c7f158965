"""One process's findings, written so that they outlive a crash.

A finding is described once, in a line of `.jsonl`; its count and each card's memory live in mapped files.
"""

from __future__ import annotations

import json
import mmap
import os
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from drynpu.findings.locate import Place
from drynpu.findings.policy import SPOOL_VARIABLE

MAX_FINDINGS = 10_000  # distinct ones in a process; later ones are counted by rule, with no line
TIMELINE_WORDS = 4 + 3 * 512  # Timeline in the native core
_SPARE_SLOTS = 1000


class Recorder:
    def __init__(self, spool: Path) -> None:
        self._stem = spool / f"{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._slots: dict[tuple[Any, ...], int] = {}
        self._lock = threading.RLock()
        self._counts = memoryview(self._mapped("counts", MAX_FINDINGS + _SPARE_SLOTS)).cast("q")
        self._write(pid=os.getpid(), rank=os.environ.get("RANK"))

    def count(self, rule: str, subject: str, place: Place, describe: Callable[[], dict[str, Any]]) -> None:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        key = rule, subject, place, test
        with self._lock:
            if key not in self._slots and len(self._slots) >= MAX_FINDINGS:
                place, test = ("", 0), ""
                key = rule, "", place, test
            if key not in self._slots:
                self._slots[key] = len(self._slots)
                self._write(
                    slot=self._slots[key],
                    rule=rule,
                    subject=key[1],
                    file=place[0],
                    line=place[1],
                    test=test,
                    **describe(),
                )
            self._counts[self._slots[key]] += 1

    def timeline(self, card: int, capacity: int) -> mmap.mmap:
        """Memory for the native core to keep a card's history in."""
        self._write(card=card, capacity=capacity)
        return self._mapped(f"card{card}", TIMELINE_WORDS)

    def _write(self, **entry: Any) -> None:
        with open(f"{self._stem}.jsonl", "a", encoding="ascii") as file:
            file.write(json.dumps(entry) + "\n")

    def _mapped(self, suffix: str, words: int) -> mmap.mmap:
        with open(f"{self._stem}.{suffix}", "w+b") as file:
            file.write(bytes(8 * words))  # not sparse: a full disk would otherwise be a SIGBUS later
            file.flush()
            return mmap.mmap(file.fileno(), 0)


_recorders: dict[int, Recorder | None] = {}


def recorder() -> Recorder | None:
    """This process's, if a launcher is collecting."""
    pid = os.getpid()
    if pid not in _recorders:
        try:
            _recorders[pid] = Recorder(Path(spool)) if (spool := os.environ.get(SPOOL_VARIABLE)) else None
        except OSError:  # the launcher has gone
            _recorders[pid] = None
    return _recorders[pid]
