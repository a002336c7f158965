"""`torch_npu.profiler.profile`. Like the vendor's, it has no `key_averages` or `events`."""

from __future__ import annotations

import atexit
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.autograd.profiler import record_function

from drynpu.errors import DrynpuError
from drynpu.files import write_file
from drynpu.npu.profiler import recording, tables, trace
from drynpu.npu.profiler.folders import real_path
from drynpu.npu.profiler.messages import checked, checked_flag, never_raises, warn, warn_once
from drynpu.npu.profiler.mstx import mstx
from drynpu.npu.profiler.options import Request, _ExperimentalConfig
from drynpu.npu.profiler.schedule import ProfilerAction
from drynpu.npu.profiler.session import Session

_LONGEST_METADATA = 4096
_ROOM_FOR_METADATA = 50 * 1024
_HOST_METRIC, _CARD_METRIC = "self_cpu_time_total", "self_npu_time_total"
_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)
_started_profiles: weakref.WeakSet[profile] = weakref.WeakSet()


@atexit.register
def _stop_at_exit() -> None:
    for started in list(_started_profiles):
        started._stop_if_left_running()


class _KinetoProfile:
    """Records from `start` to `stop`."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
    ) -> None:
        request = Request.of(
            activities,
            experimental_config,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
        )
        self.prof_if = Session(request, custom_trace_id_callback)
        self.metadata = self.prof_if.metadata

    @never_raises
    def start(self) -> None:
        self.prof_if.start()

    @never_raises
    def stop(self) -> None:
        self.prof_if.stop()

    @never_raises
    def add_metadata(self, key: str, value: str) -> None:
        self._check_metadata(key, value)
        self.metadata[key] = value

    @never_raises
    def add_metadata_json(self, key: str, value: str) -> None:
        self._check_metadata(key, value)
        self.metadata[key] = json.loads(value)

    def _check_metadata(self, key: str, value: str) -> None:
        if not all(isinstance(text, str) and len(text) <= _LONGEST_METADATA for text in (key, value)):
            raise DrynpuError(f"a key and its value must be strings of at most {_LONGEST_METADATA} characters.")
        if sum(map(sys.getsizeof, (self.metadata, key, value))) >= _ROOM_FOR_METADATA:
            raise DrynpuError("there is too much metadata already.")

    @never_raises
    def export_chrome_trace(self, output_path: str) -> None:
        write_file(real_path(output_path), trace.chrome_trace(self.prof_if.finished().events))

    @never_raises
    def export_stacks(self, output_path: str, metric: str = _HOST_METRIC) -> None:
        if not self.prof_if.request.with_stack:
            raise DrynpuError("it requires with_stack=True.")
        path, events = real_path(output_path), self.prof_if.finished().events
        if path.suffix != ".log":
            path = path.with_suffix(".log")
            warn(f"as on the card, stacks go to a .log file: {path}")
        on_card = checked("metric", metric, metric in (_HOST_METRIC, _CARD_METRIC), _HOST_METRIC) == _CARD_METRIC
        if on_card:
            warn_once(f"nothing to measure without a card for {_CARD_METRIC}, so the file is empty.")
        write_file(path, "" if on_card else tables.folded_stacks(events))

    @never_raises
    def export_memory_timeline(self, output_path: str, device: str | None = None) -> None:
        from drynpu.npu.profiler.memory_timeline import write_memory_timeline

        request = self.prof_if.request
        if not (request.record_shapes and request.profile_memory and (request.with_stack or request.with_modules)):
            raise DrynpuError("it requires record_shapes=True, profile_memory=True, and with_stack or with_modules.")
        write_memory_timeline(self.prof_if.finished().torch_results, real_path(output_path), device or "npu:0")


class profile(_KinetoProfile):
    """Records the steps that `schedule` picks, and calls `on_trace_ready` after each run of them."""

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[..., Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        execution_trace_observer: Any = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        super().__init__(
            activities=activities,
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
            with_flops=with_flops,
            with_modules=with_modules,
            experimental_config=experimental_config,
            custom_trace_id_callback=custom_trace_id_callback,
        )
        if use_cuda is not None:
            warn("use_cuda has no effect on the NPU.")
        schedule = checked("schedule", schedule, not schedule or callable(schedule), None)
        self.record_steps = bool(schedule)
        self.schedule = self.prof_if.schedule = schedule or (lambda step: ProfilerAction.RECORD)
        is_valid = not on_trace_ready or callable(on_trace_ready)
        self.on_trace_ready = checked("on_trace_ready", on_trace_ready, is_valid, None)
        self.prof_if.has_handler = bool(self.on_trace_ready)
        self.execution_trace_observer = execution_trace_observer
        self.step_num = 0
        self.current_action = self.schedule(0)
        self.stopped = False
        self._started = False
        self._step_range: tuple[record_function, int] | None = None

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, exe_type: object, exe_val: object, exc_tb: object) -> None:
        self.stop()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._stop_if_left_running()

    def _stop_if_left_running(self) -> None:
        """So that its trace is not lost. A forked child leaves that to its parent."""
        running = self.prof_if.running if hasattr(self, "_started") else None
        if running and running.events.pid == os.getpid():
            self.stop()

    @never_raises
    def start(self) -> None:
        if self._started:
            raise DrynpuError("this profiler is running already.")
        self._started, self.stopped = True, False
        _started_profiles.add(self)
        self._begin_step()
        if self.execution_trace_observer:
            self.execution_trace_observer.start()

    @never_raises
    def step(self) -> None:
        if self.stopped:
            warn("the profiler is stopped, so step() has no effect.")
            return
        self._end_step()
        previous = self.current_action
        self.step_num += 1
        self.current_action = self.schedule(self.step_num)
        if previous == ProfilerAction.RECORD_AND_SAVE:
            self._hand_over()
        elif previous == ProfilerAction.RECORD and self.current_action not in _RECORDING:
            warn(f"Incorrect schedule: RECORD followed by {self.current_action}, so on_trace_ready is not called.")
            self.prof_if.stop()
        self._begin_step()

    @never_raises
    def stop(self) -> None:
        was_started, self._started, self.stopped = self._started, False, True
        self._end_step()
        if was_started and self.current_action == ProfilerAction.WARMUP:
            warn("stopped during a warmup, so this cycle recorded nothing.")
        self._hand_over()
        if was_started and self.execution_trace_observer:
            self.execution_trace_observer.stop()

    def set_custom_trace_id_callback(self, callback: Callable[[], str]) -> None:
        self.prof_if.custom_trace_id_callback = callback

    def get_trace_id(self) -> str:
        return self.prof_if.trace_id

    @classmethod
    @never_raises
    def enable_profiler_in_child_thread(
        cls,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
    ) -> None:
        if profile_memory or with_stack or with_flops or with_modules:
            warn_once("profile_memory, with_stack, with_flops and with_modules are not implemented for child threads.")
        recording.join_from_this_thread(checked_flag("record_shapes", record_shapes))

    @classmethod
    @never_raises
    def disable_profiler_in_child_thread(cls) -> None:
        recording.leave_from_this_thread()

    def _begin_step(self) -> None:
        if not isinstance(self.current_action, ProfilerAction):
            warn_once("as on the card, only torch_npu.profiler's schedule records; torch.profiler's does not.")
        if not (self._started and self.current_action in _RECORDING):
            return
        if not self.prof_if.running:
            self.prof_if.start()
        if self.record_steps:
            name = f"ProfilerStep#{self.step_num}"
            range_id = mstx.range_start(name) if self.prof_if.request.with_mstx else 0
            self._step_range = record_function(name).__enter__(), range_id

    def _end_step(self) -> None:
        if self._step_range:
            (function, range_id), self._step_range = self._step_range, None
            function.__exit__(None, None, None)
            mstx.range_end(range_id)

    def _hand_over(self) -> None:
        if not self.prof_if.running:
            return
        self.prof_if.stop()
        try:
            if self.on_trace_ready:
                self.on_trace_ready(self)
        except Exception as error:
            warn(f"Call on_trace_ready failed. {type(error).__name__}: {error}")
