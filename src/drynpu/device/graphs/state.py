"""This thread's capture, if one is running. The runtime asks, so this loads the rest only when one begins."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, NoReturn

from drynpu.device.rules import enforce

if TYPE_CHECKING:
    from drynpu.device.graphs.recorder import Recorder
    from drynpu.device.graphs.steps import TaskGroup


class _Capture(threading.local):
    recorder: Recorder | None = None
    updated: TaskGroup | None = None  # set if the capture is of new steps for this group
    _undo: contextlib.ExitStack

    def start(self) -> Recorder:
        from drynpu.device.graphs.recorder import Recorder

        if self.recorder:
            misuse("A capture is already running on this thread: end it before another begins.")
        recorder, self._undo = Recorder(), contextlib.ExitStack()
        self._undo.enter_context(recorder.running())
        self.recorder = recorder
        return recorder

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
