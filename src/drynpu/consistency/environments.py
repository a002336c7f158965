"""A Python to check in: on a card, on the dry run's device, or with no device at all."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from drynpu.consistency.workers import Worker
from drynpu.errors import DrynpuError, say
from drynpu.machine import folders
from drynpu.options import variables_of

_START = Path(__file__).with_name("worker") / "start.py"
_DEVICE_FILES = Path("/dev")
# With a rule off, or a refusal only recorded, a check that fails on the card would pass.
_NOT_INHERITED = (
    *variables_of("policy"),
    *variables_of("reporting"),
    *variables_of("sizing"),
    "DRYNPU_FINDINGS_DIR",
    "DRYNPU_RECORDING",
)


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
                with card.worker() as worker:
                    worker.identify()
                return card
            except DrynpuError as error:
                say(f"the card does not work, so the device is simulated: {error}")
        return replace(self, mode="dry-run", chip=chip)

    def worker(self) -> Worker:
        settings = {"device": "cpu" if self.mode == "cpu" else "npu", "simulated": self.mode == "dry-run"}
        return Worker(self.python, self._command(), self._variables(), settings)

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
        folders.withdraw(variables)
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        if cache := os.environ.get("DRYNPU_CACHE_DIR"):
            variables["DRYNPU_CACHE_DIR"] = os.path.abspath(os.path.expanduser(cache))
        variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0" if self.mode == "cpu" else "1"
        variables["PYTHONHASHSEED"] = "0"  # so that sets have one order in the processes that are compared
        variables["OBJC_DISABLE_INITIALIZE_FORK_SAFETY"] = "YES"
        return variables
