"""Streams and events. Kernels run at once and a wait for a collective blocks the host, so no stream is ever behind."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import torch

from drynpu import core, enforce
from drynpu.state.capture import capture
from drynpu.state.devices import (
    DeviceLike,
    _DeviceContext,
    _exchange_device,
    _get_device_index,
    current_device,
)
from drynpu.state.lifecycle import _lazy_init

_NPU_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_ID_BITS = 16
_FIRST_EXTERNAL_ID = 64
_IPC_HANDLE_BYTES = 64

_external_handles: list[int] = []
_external_lock = threading.Lock()


def handle_of(card: int, stream_id: int) -> int:
    if stream_id >= _FIRST_EXTERNAL_ID:
        return _external_handles[stream_id - _FIRST_EXTERNAL_ID]
    return (card + 1) << _ID_BITS | stream_id


def refuse_external(stream: torch.Stream, call: str) -> None:
    if stream.stream_id >= _FIRST_EXTERNAL_ID:
        enforce.refuse("external-stream", operator=call)


class Stream(torch.Stream):
    _priority: int

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **kwargs: Any) -> Stream:
        _lazy_init()
        kwargs.pop("is_sync_launch", None)  # all work is launched so
        if kwargs:
            _check_exists(kwargs.get("device_index", 0), kwargs.get("stream_id", 0))
            self = super().__new__(cls, **kwargs)
        else:
            card = torch.device("npu", _DeviceContext(device).idx)  # as the vendor's, so the transfer converts it
            self = super().__new__(cls, device=card, priority=priority)
        self._priority = priority
        return self

    @property
    def priority(self) -> int:
        enforce.refuse("stream-priority", detail="NPU dose not support Stream.get_priority() currently.")  # so spelt
        return self._priority

    @classmethod
    def priority_range(cls) -> tuple[int, int]:
        enforce.refuse("stream-priority", detail="NPU does not support Stream.priority_range() currently.")
        return 0, 0

    @property
    def npu_stream(self) -> int:
        """A handle that names this stream; nothing stands behind it."""
        return handle_of(self.device_index, self.stream_id)

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.npu_stream)

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        refuse_external(self, "NPUStream::query. Cannot query it")
        return super().query()

    def synchronize(self) -> None:
        refuse_external(self, "NPUStream::synchronize")
        super().synchronize()

    def set_data_preprocess_stream(self, is_data_preprocess_stream: bool = False) -> None:
        """On the card this lets the stream skip the task queue. There is no queue here."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """On the card its work skips the task queue, as all work does here."""

    def __repr__(self) -> str:
        return super().__repr__().replace("Stream", "SyncLaunchStream")


class ExternalStream(Stream):
    """A stream that another library made. As on the card, it takes no events and cannot be waited for."""

    def __new__(cls, stream_ptr: int, device: DeviceLike = None, **kwargs: Any) -> ExternalStream:
        for name, phrase in (("priority", "Priority"), ("is_sync_launch", "is_sync_launch")):
            if kwargs.pop(name, 0):
                raise RuntimeError(f"{phrase} was explicitly set for an external stream")
        if not isinstance(stream_ptr, int):
            raise TypeError(f"stream_ptr is a stream's handle, not {type(stream_ptr).__name__}")
        if not stream_ptr:
            raise RuntimeError("External NPU stream does not support nullptr.")
        card = default_stream(_DeviceContext(device).idx).device_index
        with _external_lock:
            if stream_ptr not in _external_handles:
                _external_handles.append(stream_ptr)
        stream_id = _FIRST_EXTERNAL_ID + _external_handles.index(stream_ptr)
        self = super().__new__(cls, stream_id=stream_id, device_index=card, device_type=_NPU_TYPE, **kwargs)
        return cast(ExternalStream, self)


class _EventWithHandle(torch.Event):
    npu_event = 0  # until it is recorded, and then a number that names it

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.npu_event)

    def record(self, stream: Any = None) -> None:
        super().record(_given_or_current(stream, "NPUEvent::record"))
        self.npu_event = id(self)

    def wait(self, stream: Any = None) -> None:
        super().wait(_given_or_current(stream, "NPUEvent::block"))


class Event(_EventWithHandle):
    _timed: bool
    _interprocess: bool
    _ipc_handle: bytes | None = None
    _recorded_ns: int | None = None

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Event:
        # Nothing is ever pending, so how a wait would block, and in which process, changes nothing.
        if interprocess and enable_timing:
            raise RuntimeError("Parameter interprocess cannot be specified together with enable_timing.")
        self = super().__new__(cls, "npu", enable_timing=enable_timing)
        self._timed, self._interprocess = enable_timing, interprocess
        return self

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes) -> Event:
        if not isinstance(handle, bytes) or len(handle) != _IPC_HANDLE_BYTES:
            raise RuntimeError(f"An event's handle is a byte-like object of size {_IPC_HANDLE_BYTES}.")
        self = cls(interprocess=True)
        self._ipc_handle = handle
        torch.Event.record(self, default_stream(device))  # ties it to its card
        return self

    def ipc_handle(self) -> bytes:
        if not self._interprocess:
            raise RuntimeError("Only an event made with interprocess=True can go to another process.")
        if self._ipc_handle is None:
            self._ipc_handle = os.urandom(_IPC_HANDLE_BYTES)
            if self._recorded_ns is None:
                torch.Event.record(self, default_stream())
        return self._ipc_handle

    def record(self, stream: Any = None) -> None:
        super().record(stream)
        self._recorded_ns = time.monotonic_ns()

    def query(self) -> bool:
        return super().query()

    def elapsed_time(self, end_event: Event) -> float:  # type: ignore[override]
        """Milliseconds of host time."""
        if self._recorded_ns is None or end_event._recorded_ns is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        if not (self._timed and end_event._timed):
            raise RuntimeError("Both events must be created with enable_timing=True.")
        return (end_event._recorded_ns - self._recorded_ns) / 1e6

    def recorded_time(self) -> int:
        """Microseconds on the host's monotonic clock."""
        if self._recorded_ns is None:
            raise RuntimeError("Event must be recorded before getting recorded timestamp.")
        return self._recorded_ns // 1000

    def synchronize(self) -> None:
        super().synchronize()

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Event {hex(self.npu_event) if self.npu_event else 'uninitialized'}>"


class ExternalEvent(_EventWithHandle):
    """An event that a captured graph can wait on."""

    _is_spent = False  # its last record has been waited for

    def __new__(cls) -> ExternalEvent:
        return super().__new__(cls, "npu")

    def record(self, stream: Any = None) -> None:
        super().record(stream)
        self._is_spent = False

    def wait(self, stream: Any = None) -> None:
        _given_or_current(stream, "NPUEvent::block")  # and no stream joins a capture by this wait
        if self._is_spent:
            enforce.refuse("external-event-wait")
        self._is_spent = bool(self.npu_event)

    def reset(self, stream: Any = None) -> None:
        """No wait is ever held up, so there is nothing to arm again."""
        _given_or_current(stream, "NPUEvent::reset")

    def __repr__(self) -> str:
        return f"<torch_npu.npu.ExternalEvent {id(self):#x}>"


def _given_or_current(stream: object, call: str) -> torch.Stream:
    if not isinstance(stream, torch.Stream | None):  # torch would read any object's memory as a stream
        raise TypeError(f"expected a torch.npu.Stream, not {type(stream).__name__}")
    stream = current_stream() if stream is None else stream
    refuse_external(stream, call)
    return stream


def _check_exists(card: int, stream_id: int) -> None:
    core.native.current_stream(card)  # refuses a card that does not exist
    if card < 0 or not (
        0 <= stream_id <= core.profile().facts.streams_in_pool
        or 0 <= stream_id - _FIRST_EXTERNAL_ID < len(_external_handles)
    ):
        raise RuntimeError(f"There is no stream with id {stream_id} on npu:{card}.")


def _existing(card: int, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=card, device_type=_NPU_TYPE)


def _card(device: DeviceLike) -> int:
    _lazy_init()
    card = _get_device_index(device, optional=True)
    return current_device() if card == -1 else card


def from_handle(handle: int) -> Stream:
    if handle in _external_handles:
        return ExternalStream(handle)
    return _existing((handle >> _ID_BITS) - 1, handle % 2**_ID_BITS) if handle else default_stream()


def current_stream(device: DeviceLike = None) -> Stream:
    card = _card(device)
    return _existing(card, core.native.current_stream(card))


def _npu_getCurrentRawStream(device: int) -> int:
    return current_stream(device).npu_stream


def default_stream(device: DeviceLike = None) -> Stream:
    return _existing(_card(device), 0)


def _npu_setStream(stream_id: int = 0, device_index: int = 0, device_type: int = _NPU_TYPE) -> None:
    if device_type != _NPU_TYPE:
        raise ValueError("Expected a stream of the npu, but got one of another device.")
    _lazy_init()
    _check_exists(device_index, stream_id)
    _exchange_device(device_index)
    core.native.set_current_stream(device_index, stream_id)


def set_stream(stream: torch.Stream | None) -> None:
    """Also makes the stream's card current. Tests that pass a mock for a stream patch the function in `_C`."""
    if stream is not None:
        sys.modules["torch_npu"]._C._npu_setStream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )


def _sleep(cycles: int) -> None:
    """On the card this holds the stream up. Here no stream is ever behind."""
    if not isinstance(cycles, int):
        raise RuntimeError(f"torch.npu._sleep(): expected 'int', but got {type(cycles).__name__}")
    _lazy_init()


class StreamContext:
    """Makes a stream, and its card, current inside a `with` block."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._previous: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            card = self.stream.device if isinstance(self.stream, torch.Stream) else None
            self._previous.append((current_stream(card), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *args: object) -> None:
        if self.stream is not None:
            for previous in self._previous.pop():
                set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def _launch_host_func(op_stream: Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    """The stream's earlier work is done, so `fn` runs now, or else at each replay of the graph being captured."""
    _given_or_current(op_stream, "launch_callback")
    if capture.recorder:
        capture.recorder.record_host_function(lambda: fn(user_data))
    else:
        fn(user_data)


def _subscribe_report(op_stream: Stream) -> None:
    """On the card this starts the thread that runs host functions. Here the caller runs them."""
    _given_or_current(op_stream, "subscribe_report")


def _unsubscribe_report(op_stream: Stream) -> None:
    _given_or_current(op_stream, "unsubscribe_report")
