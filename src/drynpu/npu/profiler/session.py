"""A profile's recordings, one after another. Libraries reach it as `prof_if`, for `prof_path` and `analyse()`."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from drynpu import core
from drynpu.errors import DrynpuError
from drynpu.files import write_file
from drynpu.npu.profiler import folders
from drynpu.npu.profiler.messages import HOST_TIME, checked, warn, warn_once
from drynpu.npu.profiler.options import ProfilerActivity, Request
from drynpu.npu.profiler.recording import Recording
from drynpu.state.lifecycle import _lazy_init

_LONGEST_TRACE_ID = 1024
_unmeasured_so_far: set[str] = set()


class Session:
    def __init__(self, request: Request, custom_trace_id_callback: Callable[[], str] | None) -> None:
        _lazy_init()
        self.request = request
        self.custom_trace_id_callback = custom_trace_id_callback
        self.metadata: dict[str, Any] = {}
        self.schedule: object = None
        self.has_handler = False
        self.prof_path = self.trace_id = ""
        self.running: Recording | None = None
        self._finished: Recording | None = None

    def start(self) -> None:
        warn_once(f"every duration is {HOST_TIME}. The trace has no kernels of the card.")
        if names := [name for name in self.request.unmeasured() if name not in _unmeasured_so_far]:
            _unmeasured_so_far.update(names)
            warn(f"nothing to measure without a card for {', '.join(names)}.")
        self.trace_id = self._new_trace_id()
        self.running = Recording(self.request)

    def stop(self) -> None:
        recording, self.running = self.running, None
        if recording:
            recording.stop()
            self._finished = recording
            self._save(recording)

    def finished(self) -> Recording:
        if self._finished is None:
            raise DrynpuError("nothing has been recorded: stop the profiler first, and check its schedule.")
        return self._finished

    def analyse(self, *, async_mode: bool = False) -> None:
        folders.write_views(Path(self.prof_path), self.finished().events, self.request.config.export_type)

    def _new_trace_id(self) -> str:
        default = uuid.uuid4().hex.upper()
        try:
            chosen = self.custom_trace_id_callback() if self.custom_trace_id_callback else default
        except Exception as error:
            warn(f"custom_trace_id_callback failed, so the id is a random one. {type(error).__name__}: {error}")
            return default
        return checked("trace_id", chosen, isinstance(chosen, str) and len(chosen) <= _LONGEST_TRACE_ID, default)

    def _parent_folder(self) -> Path:
        """With no handler, a recording is kept only for as long as it can be exported."""
        if parent := folders.handlers_folder() if self.has_handler else folders.work_folder():
            return parent
        scratch = Path(tempfile.mkdtemp(prefix="drynpu-profile-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        return scratch

    def _save(self, recording: Recording) -> None:
        folder = folders.new_folder(self._parent_folder())
        self.prof_path = str(folder)
        rank = _rank()
        info = {
            "config": {"common_config": self._common_config(), "experimental_config": vars(self.request.config)},
            "torch_npu_version": core.profile().facts.torch_npu_version,
            "cann_version": core.profile().facts.cann_version,
            "drynpu": HOST_TIME,
            **({} if rank is None else {"rank_id": rank}),
        }
        write_file(folder / folders.RECORDING, recording.events.to_json())
        info_name = "profiler_info.json" if rank is None else f"profiler_info_{rank}.json"
        write_file(folder / info_name, json.dumps(info, indent=4, default=repr))
        write_file(folder / "profiler_metadata.json", json.dumps({**self.metadata, "trace_id": self.trace_id}))
        self.metadata.clear()

    def _common_config(self) -> dict[str, object]:
        activities = [name for name in ("CPU", "NPU") if getattr(ProfilerActivity, name) in self.request.activities]
        return {
            "activities": [f"ProfilerActivity.{name}" for name in activities],
            "schedule": getattr(self.schedule, "__dict__", None),
            **{name: value for name, value in vars(self.request).items() if isinstance(value, bool)},
        }


def _rank() -> int | str | None:
    if "RANK" in os.environ:
        return os.environ["RANK"]
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else None
