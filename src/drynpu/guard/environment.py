"""Puts the guard in every process that a launcher starts, before the program's first line."""

from __future__ import annotations

import hashlib
import os
import shlex
import sys
import time
from pathlib import Path

from drynpu.errors import DrynpuError
from drynpu.files import write_file
from drynpu.guard import checkpoints, commands, copies

_SITE = Path(__file__).with_name("site")
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from drynpu.guard.commands import main; main(*sys.argv[2:])"


def export(cache: Path) -> None:
    os.environ.setdefault(checkpoints.STARTED_VARIABLE, str(time.time_ns()))
    name = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}"
    os.environ.setdefault(copies.FOLDER_VARIABLE, str(cache / "set-aside" / name))
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != str(_SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([*entries[:1], str(_SITE), *entries[1:]])  # after the overlay
    os.environ["PATH"] = os.pathsep.join([str(_write_commands(cache)), *os.get_exec_path()])


def _write_commands(cache: Path) -> Path:
    start = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(Path(__file__).parents[2])]
    folder = cache / f"guarded-commands-{hashlib.sha256(repr(start).encode()).hexdigest()[:16]}"
    for name in commands.NAMES:
        if not os.access(folder / name, os.X_OK):
            write_file(folder / name, f'#!/bin/sh\nexec {shlex.join([*start, str(folder), name])} "$@"\n')
            try:
                (folder / name).chmod(0o755)
            except OSError as error:
                raise DrynpuError(f"cannot prepare {folder}: {error.strerror}. DRYNPU_CACHE_DIR moves it.") from None
    return folder
