"""What a shapes-only run tells of the values that it lacks. These are notes on the run, and no rules of the card's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import cache

from drynpu.ascend.rule import Rule
from drynpu.findings import record
from drynpu.guard import watch

_READ = Rule(
    "hollow-value", "note", "source", "", "the program read a value that depends on hollow tensors, and got a stand-in",
    "Losses, norms and tokens mean nothing in this run. A branch on one may go another way with true values.",
)  # fmt: skip
_ASSUMED = Rule("assumption", "note", "source", "", "", "With true values the memory can differ.")
RUN_THE_SENDER = "If the program needs that data, run it as the rank that sends it."
_silence = ContextVar("silence", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For code that runs a second time."""
    token = _silence.set(True)
    try:
        yield
    finally:
        _silence.reset(token)


def read() -> None:
    watch.run.lacks_values = True
    if not _silence.get():
        _note_first_read()


@cache
def _note_first_read() -> None:
    record.add(_READ, "", lambda: _READ.summary)


def assumed(operator: str, assumption: str, cure: str = _ASSUMED.cure) -> None:
    if not _silence.get():
        name = operator.rpartition("::")[2]
        record.add(replace(_ASSUMED, cure=cure), name, lambda: f"{name} {assumption}")


def from_native(event: str, operator: str) -> None:
    if event == "read":
        read()
    else:
        assumed(operator, "cannot work on shapes alone, so it was computed on zeros in place of the hollow values")
