"""Starting a module of `probing`: on the device that is present, or on a dry run with nothing but the profile."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drynpu.cache import cache_folder
from drynpu.machine import folders

_PACKAGE = Path(__file__).parents[1]
_START = (
    "import importlib, json, sys; sys.path[0] = sys.argv[1]; import drynpu; del sys.path[0]\n"
    "task = json.load(sys.stdin)\n"
    "if task['simulate']: drynpu.activate(force=True, **task['simulate'])\n"
    "importlib.import_module(sys.argv[2]).main(task)"
)
# They hide an error's code or the notice of a host fallback, or turn that into an error.
_MISLEADING = (
    *("TORCH_NPU_COMPACT_ERROR_OUTPUT", "TORCH_NPU_FALLBACK_CPU_DISABLE", "TORCH_CPP_LOG_LEVEL", "RANK"),
    *("TORCH_NPU_WARNING_DISABLE", "TORCH_NPU_DISABLED_WARNING", "PYTHONWARNINGS", "TORCH_TRANSFER_TO_NPU"),
)
_FOR_THE_USERS_JOB = ("ASCEND_", "PYTORCH_", "TORCH_NPU_")  # such as which cards are visible
_SECONDS_TO_DIE = 10  # a process that is stuck in a driver may never


@dataclass
class Process:
    popen: subprocess.Popen[bytes]
    log: Path

    def last_words(self) -> str:
        lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
        # The vendor's package adds a line of its own to every uncaught exception.
        return next((line for line in reversed(lines) if line.strip() and "ERR99999" not in line), "it said nothing")


def _is_overlay(entry: str) -> bool:
    return os.path.exists(os.path.join(entry, "_drynpu_overlay.py"))


def is_under_a_dry_run() -> bool:
    return any(map(_is_overlay, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))


def _variables(simulates: bool) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _MISLEADING}
    # A launcher that is waiting for findings is not to hear of these calls.
    variables.pop("DRYNPU_FINDINGS_DIR", None)
    paths = [
        os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.exists(path)
    ]
    if simulates or not is_under_a_dry_run():
        paths = [path for path in paths if not (_is_overlay(path) or Path(path).is_relative_to(_PACKAGE))]
        variables = {name: value for name, value in variables.items() if not name.startswith("DRYNPU_")}
        folders.withdraw(variables)  # or a simulated toolkit would give a card its version
    if simulates:
        variables = {name: value for name, value in variables.items() if not name.startswith(_FOR_THE_USERS_JOB)}
        variables |= {"DRYNPU_CACHE_DIR": str(cache_folder()), "OMP_NUM_THREADS": "1"}
    return variables | {"PYTHONPATH": os.pathsep.join(paths), "ASCEND_LAUNCH_BLOCKING": "1"}


@contextlib.contextmanager
def started(module: str, task: Mapping[str, Any], simulate: Mapping[str, str] | None) -> Iterator[Process]:
    """`simulate` holds arguments for `activate`. The process, and any that it has started, end with the block."""
    with tempfile.TemporaryDirectory(prefix="drynpu-record-", ignore_cleanup_errors=True) as folder:
        log, task_file = Path(folder, "log"), Path(folder, "task")
        task_file.write_text(json.dumps({**task, "simulate": simulate, "log": str(log)}), encoding="utf-8")
        command = [sys.executable, "-c", _START, str(_PACKAGE.parent), f"drynpu.probing.{module}"]
        with log.open("ab") as output, task_file.open("rb") as given:
            # In a folder of its own, since the card's runtime leaves dumps and caches where it runs.
            popen = subprocess.Popen(
                command, stdin=given, stdout=output, stderr=output, env=_variables(bool(simulate)), cwd=folder,
                start_new_session=True,
            )  # fmt: skip
        try:
            yield Process(popen, log)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(popen.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                popen.wait(_SECONDS_TO_DIE)
