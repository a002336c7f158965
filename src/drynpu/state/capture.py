"""This thread's capture of a graph, if one is running."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, NoReturn

from drynpu import enforce


class _Capture(threading.local):
    recorder: Any = None  # of `graphs`
    updated: Any = None  # a task group, if the capture is of new steps for it
    _undo: contextlib.ExitStack

    def start(self, recorder: Any) -> None:
        if self.recorder:
            misuse("A capture is already running on this thread: end it before another begins.")
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(recorder.running())
        self.recorder = recorder

    def stop(self, is_kept: bool = True) -> None:
        recorder, self.recorder, self.updated = self.recorder, None, None
        with self._undo:
            if recorder and is_kept:
                recorder.finish()


capture = _Capture()


def misuse(text: str) -> NoReturn:
    enforce.fail("graph-misuse", detail=text)


def bad_argument(text: str) -> NoReturn:
    enforce.fail("graph-arguments", detail=text)
