"""This thread's capture, if one is running. The runtime asks, so this loads the rest only when one begins."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

from drynpu.device import core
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
            raise RuntimeError("A capture is already running on this thread: end it before another begins.")
        recorder, self._undo = Recorder(), contextlib.ExitStack()
        self._undo.enter_context(recorder.running())
        core.call("set_capturing", True)
        self.recorder = recorder
        return recorder

    def stop(self) -> None:
        self.recorder = self.updated = None
        core.call("set_capturing", False)
        self._undo.close()


capture = _Capture()


def refuse_sync(cause: str) -> None:
    """Called by whatever waits for the card."""
    if capture.recorder:
        enforce.refuse("capture-sync", operator=cause)
