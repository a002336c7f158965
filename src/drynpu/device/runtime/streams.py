"""Streams and events. Work runs at once, so every stream is idle and every event has happened."""

from __future__ import annotations

import time
from typing import Any

import torch

from drynpu.device import core
from drynpu.device.runtime.devices import DeviceLike, _exchange_device, _get_device_index, current_device
from drynpu.device.runtime.lifecycle import _lazy_init

_NPU_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_ID_BITS = 16


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: DeviceLike = None, priority: int = 0, **kwargs: Any) -> Stream:
        _lazy_init()
        if kwargs:
            self = super().__new__(cls, **kwargs)
        else:
            card = torch.device("npu", _get_device_index(device, optional=True))
            self = super().__new__(cls, device=card, priority=priority)
        self.priority = priority
        return self

    @property
    def npu_stream(self) -> int:
        """A handle that names this stream; nothing stands behind it."""
        return (self.device_index + 1) << _ID_BITS | self.stream_id

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def query(self) -> bool:
        return super().query()

    def synchronize(self) -> None:
        super().synchronize()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class Event(torch.Event):
    _timed: bool
    _recorded_ns: int | None = None

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Event:
        # Nothing is ever pending, so how a wait would block, and in which process, changes nothing.
        self = super().__new__(cls, "npu", enable_timing=enable_timing)
        self._timed = enable_timing
        return self

    def record(self, stream: Any = None) -> None:
        super().record(_given_or_current(stream))
        self._recorded_ns = time.monotonic_ns()

    def wait(self, stream: Any = None) -> None:
        super().wait(_given_or_current(stream))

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
        return f"<torch_npu.npu.Event {'uninitialized' if self._recorded_ns is None else hex(id(self))}>"


def _given_or_current(stream: object) -> torch.Stream:
    if not isinstance(stream, torch.Stream | None):  # torch would read any object's memory as a stream
        raise TypeError(f"expected a torch.npu.Stream, not {type(stream).__name__}")
    return current_stream() if stream is None else stream


def _existing(card: int, stream_id: int) -> Stream:
    core.ask("current_stream", card)  # refuses a card that does not exist
    return Stream(stream_id=stream_id, device_index=card, device_type=_NPU_TYPE)


def _card(device: DeviceLike) -> int:
    _lazy_init()
    card = _get_device_index(device, optional=True)
    return current_device() if card == -1 else card


def from_handle(handle: int) -> Stream:
    return _existing((handle >> _ID_BITS) - 1, handle % 2**_ID_BITS) if handle else default_stream()


def current_stream(device: DeviceLike = None) -> Stream:
    card = _card(device)
    return _existing(card, *core.ask("current_stream", card))


def default_stream(device: DeviceLike = None) -> Stream:
    return _existing(_card(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    """Also makes the stream's card current."""
    if stream is not None:
        card = _card(stream.device)
        _exchange_device(card)
        core.call("set_current_stream", card, stream.stream_id)


class StreamContext:
    """Makes a stream, and its card, current inside a `with` block."""

    def __init__(self, stream_ctx: torch.Stream | None) -> None:
        self.stream = stream_ctx
        self._previous: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *args: object) -> None:
        if self.stream is not None:
            for previous in self._previous.pop():
                set_stream(previous)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)
