"""One process's findings, written so that they outlive a crash.

A finding is described once, in a line of `.jsonl`; its count, the counts of calls and each card's memory live in
mapped files.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import linecache
import mmap
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from drynpu.ascend.rule import Rule
from drynpu.errors import say
from drynpu.findings import baseline, spool
from drynpu.findings.fit import SHEET_WORDS
from drynpu.findings.locate import NOWHERE, Place, places
from drynpu.findings.policy import Policy
from drynpu.sizing import sizing

MAX_FINDINGS = 10_000  # distinct ones in a process; later ones are counted by rule, with no line
TIMELINE_WORDS = 4 + 3 * 512 + 1  # Timeline in the native core
_SPARE_SLOTS = 1000  # for those, and for the counts of calls

CallKind = Literal["fused_operators", "collectives", "other_operators"]
_last = threading.local()


class Recorder:
    """Writes nothing until there is something to record, and tells the launcher if it cannot."""

    def __init__(self, folder: Path, keep_going: bool, marker: mmap.mmap | None = None) -> None:
        self.folder, self.keep_going = folder, keep_going
        self.marker = marker
        with contextlib.suppress(OSError, ValueError), open(folder / spool.MARKER, "r+b") as file:
            self.marker = marker or mmap.mmap(file.fileno(), 0)  # now: later it may lack the rights, or a descriptor
        self._stem = folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._rank = os.environ.get("RANK")
        self._slots: dict[tuple[Any, ...], tuple[int, bool]] = {}
        self._call_counts: dict[tuple[str, str], memoryview] = {}
        self._lines: dict[tuple[Place, Place], int] = {}
        self._lock = threading.RLock()
        self._has_begun = self._has_failed = False

    def add(self, rule: Rule, subject: str, message: Callable[[], str], traced: Iterable[Place]) -> bool:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        key = rule.name, subject, *places(traced), test
        with self._or_tell_the_launcher():
            if key not in self._slots and len(self._slots) >= MAX_FINDINGS:
                key = rule.name, "", NOWHERE, NOWHERE, ""
            if key not in self._slots:
                self._slots[key] = len(self._slots), self._describe(rule, message(), *key[1:])
            slot, goes_on = self._slots[key]
            self._counts[slot] += 1
            _last.counter = [ctypes.addressof(ctypes.c_char.from_buffer(self._counts, 8 * slot))]
            return goes_on
        return False

    def timeline(self, card: int, capacity: int) -> mmap.mmap | None:
        """Memory for the native core to keep a card's history in."""
        with self._or_tell_the_launcher():
            self._write(card=card, capacity=capacity)
            return self._mapped(f"card{card}", TIMELINE_WORDS)
        return None

    def count_call(self, kind: CallKind, name: str) -> None:
        if counter := self._call_counts.get((kind, name)) or self.counter_of_calls(kind, name):
            counter[0] += 1

    def counter_of_calls(self, kind: CallKind, name: str = "") -> memoryview | None:
        """One word, which the native core may raise too."""
        with self._or_tell_the_launcher():
            if (kind, name) not in self._call_counts:
                counter = self._counts[len(self._slots) :][:1]
                self._write(slot=len(self._slots), calls=kind, name=name)
                self._slots[kind, name], self._call_counts[kind, name] = (len(self._slots), False), counter
            return self._call_counts[kind, name]
        return None

    def sheet(self, card: int) -> mmap.mmap | None:
        """Memory for the native core to keep what a card's memory is made of."""
        with self._or_tell_the_launcher():
            return self._mapped(f"sheet{card}", SHEET_WORDS)
        return None

    def number_of(self, where: tuple[Place, Place]) -> int:
        """Of a line that allocates, on every sheet."""
        with self._or_tell_the_launcher():
            if where not in self._lines and len(self._lines) < MAX_FINDINGS:
                self._lines[where] = len(self._lines) + 1
                self._write(allocates=self._lines[where], where=where)
        return self._lines.get(where, 0)

    def _describe(self, rule: Rule, message: str, subject: str, place: Place, library: Place, test: str) -> bool:
        file, line = place
        linecache.checkcache(file)
        fingerprint = baseline.fingerprint(linecache.getline(file, line) or f"{line or message}")
        goes_on = rule.severity == "error" and rule.has_result and not rule.fails_run
        if goes_on and not self.keep_going:
            goes_on = bool(self._baseline and self._baseline.kept_going_at(rule.name, file, line, fingerprint))
        finding: dict[str, Any] = {"rule": rule.name, "severity": rule.severity, "message": message, "cure": rule.cure}
        where = {"file": file, "line": line, "library_file": library[0], "library_line": library[1]}
        finding |= {name: value or None for name, value in where.items()}
        self._write(
            slot=len(self._slots),
            subject=subject,
            test=test,
            finding={**finding, "fingerprint": fingerprint, "kept_going": goes_on, "fails": goes_on or rule.fails_run},
        )
        return goes_on

    @cached_property
    def _baseline(self) -> baseline.Baseline | None:
        return baseline.left_in(self.folder)

    @cached_property
    def _counts(self) -> memoryview:
        self._write()  # a count with no `.jsonl` beside it would be taken for a loss
        return memoryview(self._mapped("counts", MAX_FINDINGS + _SPARE_SLOTS)).cast("q")

    @contextlib.contextmanager
    def _or_tell_the_launcher(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            if self._has_failed:
                return
            self._has_failed = True
            with contextlib.suppress(OSError):
                if self.marker:
                    self.marker[0] = 1
                else:
                    (self.folder / spool.MARKER).unlink()
            with contextlib.suppress(OSError):
                say(f"process {os.getpid()} cannot record its findings in {self.folder}: {error.strerror}")

    def _write(self, **entry: Any) -> None:
        process = {"pid": os.getpid(), "rank": self._rank, "shapes_only": sizing().shapes_only}
        entries = [entry] if self._has_begun else [process, entry]
        with open(f"{self._stem}.jsonl", "a", encoding="ascii") as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries if entry))
        self._has_begun = True

    def _mapped(self, suffix: str, words: int) -> mmap.mmap:
        with open(f"{self._stem}.{suffix}", "w+b") as file:
            file.write(bytes(8 * words))  # not sparse: a full disk would otherwise be a SIGBUS later
            file.flush()
            return mmap.mmap(file.fileno(), 0)


_recorder: Recorder | None = None
_has_looked = False
on_change: list[Callable[[], None]] = []  # for whoever holds memory of the recorder's


def recorder() -> Recorder | None:
    """This process's, if a launcher is collecting."""
    return _recorder


def join_the_run() -> None:
    """As the device starts, since the program may clear its environment afterwards."""
    if not _has_looked:
        if folder := spool.find():
            spool.restore_settings(folder)
        record_in(folder)


def record_in(folder: Path | None) -> None:
    global _recorder, _has_looked
    _recorder, _has_looked = Recorder(folder, Policy.read().keep_going) if folder else None, True
    for callback in on_change:
        callback()


def add(rule: Rule, subject: str, message: Callable[[], str], traced: Iterable[Place] = ()) -> bool:
    """Counts a finding at the user's line. True if it is a refusal that the run goes on past.

    `subject` tells apart findings of one rule on one line. `traced` are lines further in than the stack.
    """
    return _recorder.add(rule, subject, message, traced) if _recorder else False


def take_counter() -> list[int]:
    """The address of the count that this thread has just raised, if it has: the native core raises it for repeats."""
    return list(vars(_last).pop("counter", ()))


def count_call(kind: CallKind, name: str = "") -> None:
    if _recorder:
        _recorder.count_call(kind, name)


def _after_fork() -> None:
    global _recorder
    _recorder = _recorder and Recorder(_recorder.folder, _recorder.keep_going, _recorder.marker)


os.register_at_fork(after_in_child=_after_fork)
