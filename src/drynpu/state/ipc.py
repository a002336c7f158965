"""Storages that other processes map. `native/sharing.cpp` keeps the counts that say when one may be freed."""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from functools import cache
from multiprocessing.util import Finalize
from typing import Any

import torch

from drynpu import core
from drynpu.state import borrowed
from drynpu.state.devices import DeviceLike
from drynpu.state.lifecycle import _lazy_init

_CLOSE_ON_EXEC = 1
_PAUSE_SECONDS = 0.001


def _nameless_file() -> int:
    """In memory, and gone even after a kill; -1 if there is none. conda's Python has no `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    return int(create(b"drynpu", _CLOSE_ON_EXEC)) if create else -1


class _Outbox:
    """The one file that holds all that a process has sent. Its handle is plain bytes, which any process can open."""

    def __init__(self) -> None:
        self.file = _nameless_file()
        path = f"/proc/{os.getpid()}/fd/{self.file}"
        if not os.path.exists(path):
            self.file, path = tempfile.mkstemp(prefix="drynpu-shared-")
            Finalize(None, os.unlink, (path,), exitpriority=-100)
        self.token = int.from_bytes(os.urandom(7), "big") + 1  # tells this process from a later one with its id
        self.handle = os.fsencode(f"{self.token}:{path}")


sending = threading.Condition(threading.Lock())  # while it is held, no storage moves
os.register_at_fork(before=sending.acquire, after_in_parent=sending.release, after_in_child=sending.release)
_in_use: list[tuple[int, list[int]]] = []  # of each running compiled call: its thread, and its inputs' addresses
_waiting: list[int] = []  # the senders that those hold up
os.register_at_fork(after_in_child=_in_use.clear)


@contextlib.contextmanager
def left_in_place(values: list[Any], positions: Sequence[int]) -> Iterator[None]:
    """For code that works on host aliases of these values: a send of one waits until it ends."""
    if _waiting:  # or calls back to back would starve them
        time.sleep(_PAUSE_SECONDS * 4)
    with sending:
        _in_use.append(use := (threading.get_ident(), [values[position].data_ptr() for position in positions]))
    try:
        yield
    finally:
        _in_use.remove(use)


def _wait_until_unused(storage: torch.UntypedStorage) -> None:
    """Called with `sending` held."""
    start, size = storage.data_ptr(), storage.nbytes()
    _waiting.append(start)
    try:
        while users := {user for user, places in list(_in_use) if any(0 <= place - start < size for place in places)}:
            if threading.get_ident() in users:
                raise RuntimeError(
                    "drynpu cannot send an npu tensor from the compiled code that uses it. Send a clone."
                )
            sending.wait(_PAUSE_SECONDS)
    finally:
        _waiting.remove(start)


@cache
def _outbox_of(process: int) -> _Outbox:
    return _Outbox()


def _untyped(storage: Any) -> torch.UntypedStorage:
    return storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage


def _share_npu_(storage: Any) -> tuple[Any, ...]:
    """The arguments of `_new_shared_npu`. The counter is found as the storage is, and no event has to be waited for."""
    storage = _untyped(storage)
    if storage.device.type != "npu":
        raise RuntimeError("_share_npu_: only available on NPU")
    if storage.nbytes() == 0:
        return storage.device.index, None, 0, 0, None, 0, None, False
    with sending:
        _wait_until_unused(storage)
        outbox = _outbox_of(os.getpid())
        aliases, address = borrowed.aliases_of(storage), storage.data_ptr()
        offset = core.native.send_storage(storage, outbox.file, outbox.token, borrowed.can_move(storage))
        if storage.data_ptr() != address:
            aliases.move = address, storage.data_ptr()
            aliases.sent = borrowed.bytes_of(storage) if aliases.is_in_graph else None
    return storage.device.index, outbox.handle, storage.nbytes(), offset, outbox.handle, offset, None, False


def _new_shared_npu(device: DeviceLike, handle: bytes, size: int, offset: int, *counter_and_event: Any) -> Any:
    _lazy_init()
    token, _, path = os.fsdecode(handle).partition(":")
    if not token.isdecimal():
        raise RuntimeError(f"{handle!r} is not the handle of an npu storage.")
    try:
        file = os.open(path, os.O_RDWR)
    except OSError as error:
        raise RuntimeError(
            f"Cannot open an npu tensor of another process ({error.strerror}). "
            "As on the card, the sender has to be on this machine, and to live until the tensor is received."
        ) from None
    try:
        return borrowed.attached_storage(device, core.native.attach_sent, file, int(token), offset, size)
    finally:
        os.close(file)


def _release_ipc_counter_npu(handle: bytes, offset: int, *, device: DeviceLike = None) -> None:
    """Tells the sender that a handle will not be opened."""
    _new_shared_npu(device, handle, 0, offset)


def ipc_collect() -> None:
    _lazy_init()
    core.native.collect_sent()
