"""One run of torch's profiler, and its events in our form.

They are read from torch's event tree: the JSON that it exports is invalid if a name holds a quote, and lists GPUs.
"""

from __future__ import annotations

import gc
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch._C._profiler import _EventType, _TensorMetadata
from torch.autograd import profiler, profiler_legacy

from drynpu.errors import DrynpuError
from drynpu.npu.profiler import kept_code
from drynpu.npu.profiler.events import FRAME_SEPARATOR, GC, MSTX, OPERATOR, PYTHON, Events, MemoryChange, Span
from drynpu.npu.profiler.mstx import Listener
from drynpu.npu.profiler.options import Request

_MODULE_CALL = "nn.Module: "
_OUR_PLUMBING = ("drynpu::", "drynpu_hccl::")
_child_thread = threading.local()


class Recording:
    current: Recording | None = None

    def __init__(self, request: Request) -> None:
        # Before torch is asked: its second profiler would cancel the first.
        if Recording.current or torch.autograd._profiler_enabled():
            raise DrynpuError("another profiler is running, and only one can at a time.")
        self.request = request
        self.events = Events(os.getpid())
        self.listener = Listener(request.with_mstx, request.wants_domain)
        self._collection_start = self._end = 0
        self._traced_code: list[object] = []
        if request.with_stack or request.with_modules:
            kept_code.start(self._traced_code)
        # Not torch.profiler.profile, which transfer_to_npu and some libraries replace with ours.
        self._profiler = profiler.profile(
            use_kineto=True,
            record_shapes=request.record_shapes,
            profile_memory=request.profile_memory,
            with_stack=request.with_stack or request.with_modules,
        )
        self._profiler.__enter__()
        # torch leaves a card's allocation or release out of the tree unless something encloses it.
        self._root = profiler.record_function("drynpu::recording").__enter__()
        Recording.current, Listener.current = self, self.listener
        if request.config.with_gc and request.with_operators:
            gc.callbacks.append(self._note_collection)

    def stop(self) -> None:
        Recording.current = Listener.current = None
        if self._note_collection in gc.callbacks:
            gc.callbacks.remove(self._note_collection)
        self._root.__exit__(None, None, None)
        self._profiler.__exit__(None, None, None)
        self._end = time.time_ns()
        kept_code.stop()
        self._read_tree()
        for found in list(self.listener.ranges.values()):
            self.events.spans.append(Span(MSTX, f"mstx {found['args']['domain']}", **{"end": self._end, **found}))
        self.events.memory.sort(key=lambda change: change.time)

    @property
    def torch_results(self) -> Any:
        return self._profiler.kineto_results

    def _note_collection(self, phase: str, info: object) -> None:
        now, least_ms = time.time_ns(), self.request.config.gc_detect_threshold or 0
        if phase == "start":
            self._collection_start = now
        elif self._collection_start and now - self._collection_start >= least_ms * 1e6:
            self.events.spans.append(Span(GC, "Python GC", "GC", self._collection_start, now))

    def _read_tree(self) -> None:
        pending: list[tuple[Any, tuple[str, ...], str]]
        pending = [(root, (), "") for root in self.torch_results.experimental_event_tree()]
        while pending:
            event, frames, operator = pending.pop()
            if event.tag == _EventType.Allocation:
                self._add_memory_change(event, operator)
            elif event.tag == _EventType.TorchOp and not event.name.startswith(_OUR_PLUMBING):
                operator = event.name
                self._add_span(OPERATOR, f"Thread {event.start_tid}", event, self._operator_args(event, frames))
            elif event.tag in (_EventType.PyCall, _EventType.PyCCall):
                frames = (event.name, *frames) if event.tag == _EventType.PyCall else frames
                if self.request.with_stack or event.name.startswith(_MODULE_CALL):
                    self._add_span(PYTHON, f"Thread {event.start_tid} Python", event, {})
            pending += [(child, frames, operator) for child in event.children]

    def _add_span(self, category: str, track: str, event: Any, args: dict[str, Any]) -> None:
        if self.request.with_operators:
            start, end = event.start_time_ns, event.end_time_ns
            end = end if start <= end <= self._end else max(start, self._end)  # it was still open
            self.events.spans.append(Span(category, track, event.name, start, end, args))

    def _add_memory_change(self, event: Any, operator: str) -> None:
        block = event.extra_fields
        if block.device.type == "npu":
            sizes = block.alloc_size, block.total_allocated, block.total_reserved
            self.events.memory.append(
                MemoryChange(event.start_time_ns, block.device.index, block.ptr, *sizes, operator)
            )

    def _operator_args(self, event: Any, frames: tuple[str, ...]) -> dict[str, Any]:
        args: dict[str, Any] = {"Sequence number": event.extra_fields.sequence_number}
        if self.request.record_shapes:
            inputs = event.extra_fields.inputs
            args["Input Dims"] = _dims(value.sizes if isinstance(value, _TensorMetadata) else () for value in inputs)
            args["Input type"] = ";".join(map(_type_name, inputs))
        if self.request.with_stack:
            args["Call stack"] = FRAME_SEPARATOR.join(name for name in frames if not name.startswith(_MODULE_CALL))
        if self.request.with_modules:
            args["Module Hierarchy"] = FRAME_SEPARATOR.join(name for name in frames if name.startswith(_MODULE_CALL))
        return args


def _dims(shapes: Iterable[Iterable[int]]) -> str:
    return ";".join(",".join(map(str, shape)) for shape in shapes)


def _type_name(value: object) -> str:
    if isinstance(value, _TensorMetadata):
        return str(value.dtype).removeprefix("torch.")
    return "" if value is None else "List" if isinstance(value, list) else "Scalar"


def join_from_this_thread(record_shapes: bool) -> None:
    """torch's profiler follows one thread. Its older one can run beside it, in another."""
    if Recording.current is None or torch.autograd._profiler_enabled():
        return
    state, experimental = torch._C._profiler.ProfilerState.CPU, torch._C._profiler._ExperimentalConfig()
    config = torch._C._profiler.ProfilerConfig(state, record_shapes, False, False, False, False, experimental)
    _child_thread.joined = Recording.current, time.time_ns()
    torch.autograd._enable_profiler_legacy(config)


def leave_from_this_thread() -> None:
    if not hasattr(_child_thread, "joined"):
        return
    recording, origin = vars(_child_thread).pop("joined")
    spans = recording.events.spans
    events = profiler_legacy._parse_legacy_records(torch.autograd._disable_profiler_legacy())
    if recording.request.with_operators and recording is Recording.current:
        for event in events:
            start, end = (origin + int(1000 * moment) for moment in (event.time_range.start, event.time_range.end))
            args = {"Input Dims": _dims(event.input_shapes)} if event.input_shapes else {}
            spans.append(Span(OPERATOR, f"Thread {event.thread}", event.name, start, end, args))
