"""The vendor's `*_ascend_pt` folders: where they go, and turning the recording in one into views."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from drynpu.errors import DrynpuError
from drynpu.files import write_file
from drynpu.npu.profiler import tables, trace
from drynpu.npu.profiler.events import Events
from drynpu.npu.profiler.messages import checked, checked_flag, never_raises, warn, warn_once
from drynpu.npu.profiler.options import ExportType, checked_export_types

RECORDING = "FRAMEWORK/drynpu_events.json"
_LONGEST_WORKER_NAME = 225
_HALF_THE_CORES = max(1, (os.cpu_count() or 1) // 2)


@dataclass
class _Destination:
    parent: Path | None = None
    worker: str | None = None


# As on the card, the handler that was made last decides, so a callback of the user's own may wrap it.
_destination = _Destination()


def real_path(path: str | os.PathLike[str]) -> Path:
    if not path:
        raise DrynpuError("the path is empty.")
    return Path(path).expanduser().resolve()


def work_folder() -> Path | None:
    return Path(path).absolute() / "profiling_data" if (path := os.environ.get("ASCEND_WORK_PATH")) else None


def handlers_folder() -> Path:
    return _destination.parent or work_folder() or Path.cwd()


def new_folder(parent: Path) -> Path:
    worker, moment = _destination.worker or socket.gethostname(), datetime.now()
    while True:
        folder = parent / f"{worker}_{os.getpid()}_{moment.strftime('%Y%m%d%H%M%S%f')[:-3]}_ascend_pt"
        if not folder.exists():
            folder.mkdir(parents=True)
            return folder
        moment += timedelta(milliseconds=1)


def write_views(folder: Path, events: Events, export_types: list[str]) -> None:
    if ExportType.Db in export_types:
        warn_once("export_type 'db' is not implemented in drynpu. The text files are written.")
    # The last tells whoever watches the folder that the others are whole.
    views = {"trace_view.json": trace.chrome_trace(events), **tables.csv_files(events), "analyse.done": ""}
    for name, text in views.items():
        write_file(folder / "ASCEND_PROFILER_OUTPUT" / name, text)


@never_raises
def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[Any], None]:
    """With `async_mode` too, the files are whole when the handler returns."""
    if not (dir_name is None or (dir_name and isinstance(dir_name, str))):
        warn(f"Invalid parameter dir_name: {dir_name!r}. As on the card, it has to be a str; using the default folder.")
        dir_name = None
    parent = real_path(dir_name) if dir_name else None
    if parent and parent.is_file():
        raise DrynpuError(f"{parent} is a file, not a folder.")
    is_valid = worker_name is None or (isinstance(worker_name, str) and 0 < len(worker_name) <= _LONGEST_WORKER_NAME)
    _destination.parent, _destination.worker = parent, checked("worker_name", worker_name, is_valid, None)
    analyse_now = checked_flag("analyse_flag", analyse_flag, True)
    checked_flag("async_mode", async_mode)

    def handler_fn(prof_inst: Any) -> None:
        if analyse_now:
            prof_inst.prof_if.analyse()

    return handler_fn


@never_raises
def analyse(
    profiler_path: str, max_process_number: int = _HALF_THE_CORES, export_type: str | list[str] | None = None
) -> None:
    """Writes the views of one `*_ascend_pt` folder, or of each one in a folder. One process is enough for it."""
    path, export_types = real_path(profiler_path), checked_export_types(export_type)
    if not path.is_dir():
        raise DrynpuError(f"{path} does not exist, or is not a folder.")
    recordings = [*path.glob(RECORDING)] or sorted(path.glob(f"*/{RECORDING}"))
    if not recordings:
        warn(f"{path} holds no recording of drynpu's. One from a card needs the vendor's torch_npu.")
    for recording in recordings:
        try:
            events = Events.from_json(recording.read_text(encoding="utf-8"))
        except (OSError, ValueError, KeyError, TypeError) as error:
            warn(f"cannot read {recording}: {error}")
        else:
            write_views(recording.parents[1], events, export_types)
