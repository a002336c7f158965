"""Limits on cores and on time. On the card they change speed and no value; here they are kept and can be read back."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from drynpu.state.devices import checked_index
from drynpu.state.lifecycle import _lazy_init
from drynpu.state.properties import get_device_properties
from drynpu.state.streams import Stream

_of_cards: dict[int, dict[str, int]] = {}
_of_streams: dict[Stream, dict[str, int]] = {}


def _all_cores(card: int) -> dict[str, int]:
    properties = get_device_properties(card)
    return {"cube_core_num": properties.cube_core_num, "vector_core_num": properties.vector_core_num}


def _limits(card: int, *counts: int) -> dict[str, int]:
    limits = {}
    for (name, most), count in zip(_all_cores(card).items(), map(operator.index, counts), strict=True):
        if not -1 <= count <= most:
            raise RuntimeError(f"{name} cannot be limited to {count}: the card has {most}.")
        if count != -1:
            limits[name] = count
    return limits


def _checked_card(device: int) -> int:
    if type(device) is not int:
        raise TypeError(f"device must be an int, but got {type(device).__name__}")
    return checked_index(device)


def _checked_stream(stream: Stream) -> Stream:
    if stream is None:
        raise AssertionError("stream cannot be None")
    if not isinstance(stream, Stream):
        raise AssertionError(f"stream should be torch_npu.npu.Stream, not {type(stream)}")
    return stream


class _Once:
    def __init__(self, function: Callable[..., None]) -> None:
        self.func = function
        self.called = False

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self.called:
            raise RuntimeError(f"Function '{self.func.__name__}' has already been called: a process may call it once.")
        self.called = True
        self.func(*args, **kwargs)


@_Once
def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    _of_cards[device] = _limits(_checked_card(device), cube_num, vector_num)


def get_device_limit(device: int) -> dict[str, int]:
    return _all_cores(_checked_card(device)) | _of_cards.get(device, {})


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    limits = _limits(_checked_stream(stream).device_index, cube_num, vector_num)
    _of_streams.setdefault(stream, {}).update(limits)


def reset_stream_limit(stream: Stream) -> None:
    _of_streams.pop(_checked_stream(stream), None)


def get_stream_limit(stream: Stream) -> dict[str, int]:
    return get_device_limit(_checked_stream(stream).device_index) | _of_streams.get(stream, {})


def set_op_timeout_ms(timeout: int) -> None:
    """The host's time says nothing of the card's, so no operator is ever cut off."""
    if not isinstance(timeout, int):
        raise RuntimeError(f"set_op_timeout_ms takes an int of milliseconds, not {type(timeout).__name__}")
    if timeout < 0:
        raise OverflowError(f"set_op_timeout_ms: can't convert negative value to unsigned int: {timeout}")
    if timeout >= 2**32:
        raise OverflowError(f"set_op_timeout_ms: Overflow when unpacking {timeout} into 32 bits")
    _lazy_init()
