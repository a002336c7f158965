"""Runs jobs one after another, as a stream on the card does."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable


class Lane:
    """A job must not raise. The thread is a daemon, unlike an executor's, so that a failing rank can exit."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], None]] = deque()
        self._runner: int | None = None  # the thread that is in a job
        self._thread: threading.Thread | None = None
        self._closed = False

    def submit(self, job: Callable[[], None], blocking: bool) -> None:
        """A caller that would only wait runs the job itself, if it is next."""
        if self._runner == threading.get_ident():
            # From a future's callback. On the card that runs at once, so its calls come before any that were queued.
            job()
            return
        with self._changed:
            if not blocking or self._jobs or self._runner:
                self._jobs.append(job)
                self._wake()
                return
            self._runner = threading.get_ident()
        try:
            job()
        finally:
            self._release()

    def drain(self, seconds: float) -> bool:
        """Whether every job ended in time."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._jobs or self._runner), seconds)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="hccl", daemon=True)
            self._thread.start()
        self._changed.notify_all()

    def _release(self) -> None:
        with self._changed:
            self._runner = None
            self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: not self._runner if self._jobs else self._closed)
                if not self._jobs:
                    self._thread = None
                    return
                self._runner = threading.get_ident()
            try:
                self._jobs.popleft()()
            finally:
                self._release()
