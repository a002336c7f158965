"""Ends a job early and with status 0, and tells the launcher why."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from drynpu.errors import say
from drynpu.findings import spool
from drynpu.findings.locate import places
from drynpu.findings.report import Stop

_MOST_TRIES = 20  # for a program that catches SystemExit


class _Progress:
    steps = 0  # of an optimizer
    tries = 0  # to stop


progress = _Progress()
before_stopping: list[Callable[[], None]] = []
_folder = spool.find()  # now, since the program may clear its environment


def stop(reason: str, as_asked: bool = False, at_once: bool = False) -> NoReturn:
    """`reason` completes "the job was stopped". `at_once` runs none of the program's clean-up."""
    progress.tries += 1
    if progress.tries == 1:
        file, line = places()[0]
        stopped = Stop(reason, progress.steps, as_asked, file or None, line or None)
        if not (_folder and spool.note_stop(_folder, stopped)):
            say(f"the job was stopped {reason}")
    for action in before_stopping:
        action()
    if at_once or progress.tries > _MOST_TRIES or threading.current_thread() is not threading.main_thread():
        _end_at_once()
    raise SystemExit(0)


def insist() -> None:
    """For a program that has caught the stop, and goes on training."""
    if progress.tries:
        _end_at_once()


def follow_the_others() -> None:
    """For a rank that has lost another, which is no fault if that one was stopped."""
    if _folder and spool.stop_in(_folder):
        for action in before_stopping:
            action()
        _end_at_once()


def _end_at_once() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(0)
