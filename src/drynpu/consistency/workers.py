"""A process in the Python that is being checked, which does one task after another."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, TypeVar

from drynpu.errors import DrynpuError

_SILENT_SECONDS = 900  # the dry run may have to compile its device first; a task's own limit is the worker's to keep
Event = dict[str, Any]
_First = TypeVar("_First")
_Second = TypeVar("_Second")


class Worker:
    """It starts when it is first needed. `heartbeat` is called all the while that it is waited for."""

    def __init__(self, python: str, command: list[str], variables: dict[str, str], settings: dict[str, Any]) -> None:
        self.python, self._command, self._variables, self._settings = python, command, variables, settings
        self.heartbeat: Callable[[], None] = lambda: None
        self._running: tuple[subprocess.Popen[bytes], IO[bytes], Path] | None = None
        self._resources = contextlib.ExitStack()
        self._may_import_ahead = True

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def another(self) -> Worker:
        """The same, with nothing behind it."""
        twin = Worker(self.python, self._command, self._variables, self._settings)
        twin.heartbeat = self.heartbeat
        return twin

    def start(self) -> tuple[subprocess.Popen[bytes], IO[bytes], Path]:
        if self._running:
            return self._running
        keep = self._resources.enter_context
        scratch = Path(keep(tempfile.TemporaryDirectory(prefix="drynpu-", ignore_cleanup_errors=True))).resolve()
        settings, events, log = (scratch / name for name in ("settings", "events", "log"))
        settings.write_text(json.dumps({**self._settings, "scratch": str(scratch)}), encoding="utf-8")
        events.touch()
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    [*self._command, str(settings), str(events)],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    cwd=scratch,
                    env=self._variables,
                    start_new_session=True,
                )
            except OSError as error:
                raise DrynpuError(f"cannot start {self.python}: {error.strerror}.") from None
        self._resources.callback(_stop, process)
        self._running = process, keep(events.open("rb")), log
        return self._running

    def stop(self) -> None:
        self._resources.close()
        self._running = None

    def ask(self, task: str, seconds: float, module: str = "", **fields: Any) -> list[Event]:
        """The last event is `died` if the task crashed, or was silent for `seconds`. `module` is imported ahead."""
        process, _, _ = self.start()
        assert process.stdin
        request = {"task": task, "seconds": seconds, "module": module, "import_ahead": self._may_import_ahead, **fields}
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        events = list(self._events(_SILENT_SECONDS + 4 * seconds))
        if events[-1:] != [{"event": "spent"}]:
            return events
        if not self._may_import_ahead:
            raise DrynpuError(f"{self.python} cannot run checks: it starts the card as it imports torch.")
        self.stop()  # an import started the card, which the task's fork could then not use
        self._may_import_ahead = False
        return self.ask(task, seconds, module, **fields)

    def identify(self) -> dict[str, Any]:
        event = self.ask("identify", _SILENT_SECONDS)[0]
        if event.pop("event") != "identified":
            raise DrynpuError(f"{self.python} cannot run checks: {event['message']}")
        return {**event, "executable": self.python}

    def _events(self, patience: float) -> Iterator[Event]:
        process, stream, log = self.start()
        pending, heard = b"", time.monotonic()
        while True:
            status = process.poll()
            *lines, pending = (pending + (b"" if stream.closed else stream.read())).split(b"\n")
            for event in map(json.loads, lines):
                if event["event"] == "unfit":
                    raise DrynpuError(f"{self.python} cannot run checks: {event['message']}")
                if event["event"] == "end":
                    return
                yield event
                if event["event"] == "spent":
                    return
                heard = time.monotonic()
            silence = time.monotonic() - heard
            if status is not None or silence > patience:
                ending = "it hung" if status is None else f"it ended with status {status}"
                raise DrynpuError(f"{self.python} cannot run checks: {_last_words(log) or ending}")
            self.heartbeat()
            time.sleep(min(0.003 + silence / 20, 0.05))


def both(first: Callable[[], _First], second: Callable[[], _Second]) -> tuple[_First, _Second]:
    """Side by side. An interruption does not wait for the first."""
    future: Future[_First] = Future()

    def run() -> None:
        try:
            future.set_result(first())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    other = second()
    return future.result(), other


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The worker ends its task when its input closes. Then goes whatever is left."""
    assert process.stdin
    with contextlib.suppress(OSError):
        process.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.terminate()
        process.wait(3)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_words(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 2000))
        last = stream.read().decode(errors="replace").strip().rpartition("\n")[2]
    return last.removeprefix("drynpu: error: ")
