"""Starts the worker in some Python: on a card, on the dry run's device, or with no device at all."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drynpu.errors import DrynpuError, say
from drynpu.options import variables_of

_START = Path(__file__).with_name("worker") / "start.py"
_DEVICE_FILES = Path("/dev")
_STARTUP_SECONDS = 900  # the dry run may have to compile its device first
# With a rule off, or a refusal only recorded, a check that fails on the card would pass.
_NOT_INHERITED = (*variables_of("policy"), *variables_of("reporting"), "DRYNPU_FINDINGS_DIR")

Event = dict[str, Any]


@dataclass(frozen=True)
class Environment:
    python: str
    mode: str = "cpu"  # or card, or dry-run
    chip: str | None = None

    @classmethod
    def of(cls, python: str) -> Environment:
        path = Path(python).expanduser()
        # Links are not followed: a virtual environment's python is one.
        found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(python))
        if not found:
            raise DrynpuError(f"--python: {python} is not a program. Give the python of an environment with torch.")
        return cls(os.path.abspath(found))

    @property
    def without_device(self) -> Environment:
        return replace(self, mode="cpu")

    def with_device(self, chip: str | None = None) -> Environment:
        """On a card where one works, and otherwise on the dry run's device."""
        if any(_DEVICE_FILES.glob("davinci[0-9]*")):
            card = replace(self, mode="card")
            try:
                list(card.events({}, _STARTUP_SECONDS))
                return card
            except DrynpuError as error:
                say(f"the card does not work, so the device is simulated: {error}")
        return replace(self, mode="dry-run", chip=chip)

    def _command(self) -> list[str]:
        if self.mode != "dry-run":
            return [self.python, str(_START)]
        chip = ["--chip", self.chip] if self.chip else []
        return [sys.executable, "-m", "drynpu", "run", "--force", *chip, self.python, str(_START)]

    def _variables(self) -> dict[str, str]:
        # This process may itself be under `drynpu run`, whose overlay must not pass for a card or reach the CPU run.
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        paths = [os.path.abspath(path) for path in inherited if not Path(path, "_drynpu_overlay.py").exists()]
        variables = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        if cache := os.environ.get("DRYNPU_CACHE_DIR"):
            variables["DRYNPU_CACHE_DIR"] = os.path.abspath(os.path.expanduser(cache))
        variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0" if self.mode == "cpu" else "1"
        return variables

    def events(self, request: dict[str, Any], timeout: float) -> Generator[Event]:
        """The worker's events. The last is `died` if it crashed or was silent for `timeout` seconds."""
        with tempfile.TemporaryDirectory(prefix="drynpu-", ignore_cleanup_errors=True) as scratch:
            asked, told, log, work = (Path(scratch, name) for name in ("request", "events", "log", "work"))
            asked.write_text(json.dumps({**request, "on_device": self.mode != "cpu"}), encoding="utf-8")
            told.touch()
            work.mkdir()
            with log.open("wb") as output:
                try:
                    process = subprocess.Popen(
                        [*self._command(), str(asked), str(told)],
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        cwd=work,  # tests leave files behind
                        env=self._variables(),
                        start_new_session=True,
                    )
                except OSError as error:
                    raise DrynpuError(f"cannot start {self.python}: {error.strerror}.") from None
            try:
                yield from self._follow(process, told, log, timeout)
            finally:
                _stop(process)

    def _follow(self, process: subprocess.Popen[bytes], told: Path, log: Path, timeout: float) -> Generator[Event]:
        deadline, is_ready, pending = time.monotonic() + _STARTUP_SECONDS, False, b""
        with told.open("rb") as stream:
            while True:
                status = process.poll()
                *lines, pending = (pending + stream.read()).split(b"\n")
                for event in map(json.loads, lines):
                    if event["event"] == "end":
                        return
                    if event["event"] == "unfit":
                        raise DrynpuError(f"{self.python} cannot run checks: {event['message']}")
                    yield event
                    # Importing a large test file is slow, and is no test's fault.
                    allowed = timeout if event.get("case") else max(3 * timeout, 60)
                    deadline, is_ready = time.monotonic() + allowed, True
                if status is not None or time.monotonic() > deadline:
                    break
                time.sleep(0.02)
        if not is_ready:
            raise DrynpuError(f"{self.python} cannot run checks: {_last_words(log) or _ending(status, timeout)}")
        yield {"event": "died", "message": _ending(status, timeout)}


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The launcher gets a moment to tidy up; then goes whatever the tests have started."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.terminate()
        process.wait(3)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"it hung, and was stopped after {timeout:g} s"
    return f"it crashed: {signal.strsignal(-status)}" if status < 0 else f"it ended the process, with status {status}"


def _last_words(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - 2000))
        last = stream.read().decode(errors="replace").strip().rpartition("\n")[2]
    return last.removeprefix("drynpu: error: ")
