"""Counting cards and choosing the current one."""

from __future__ import annotations

import operator
from typing import Any

import torch

from drynpu import core, enforce
from drynpu.state.lifecycle import _lazy_init

DeviceLike = Any  # an index, a string, a torch.device, a torch.npu.device, or None for the current card


def device_count() -> int:
    return core.native.card_count()


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    _lazy_init()
    return core.native.current_card()


def _get_device_index(device: DeviceLike, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, _DeviceContext):
        return device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "npu":
            raise ValueError(f"Expected a npu {'or cpu ' if allow_cpu else ''}device, but got: {device}")
        device = device.index
    if device is not None:
        return operator.index(device)
    if not optional:
        raise ValueError("Expected a torch.device with a specified index or an integer")
    return current_device()


def checked_index(device: DeviceLike, role: str = "device") -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < device_count():
        enforce.fail("invalid-card", role=role, index=index, count=device_count())
    return index


def set_device(device: DeviceLike) -> None:
    _exchange_device(_get_device_index(device, optional=True))


def _exchange_device(index: int) -> int:
    """Make a card current and return the one that was. A negative index changes nothing."""
    if index < 0:
        return -1
    previous = current_device()
    core.native.set_current_card(min(index, 2**31))
    return previous


class device:
    """Makes a card current inside a `with` block."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *args: object) -> None:
        _exchange_device(self.prev_idx)


_DeviceContext = device  # the vendor's signatures hide the class behind a parameter of the same name


class device_of(device):
    """Makes the card of a tensor or storage current inside a `with` block."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.is_npu else -1)


def synchronize(device: DeviceLike = None) -> None:
    """Waits for the card's collectives and messages. All other work runs at once."""
    _lazy_init()
    core.native.synchronize(_get_device_index(device, optional=True))


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    return checked_index(device_id) != checked_index(peer_device_id, "peer device")
