"""The memory that a graph reads and writes. As on the card, a graph knows addresses, not Python's names."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from drynpu.core.aliases import on_host
from drynpu.state.borrowed import aliases_of, tensor_on


class Buffer:
    """A storage. One that the capture made is held weakly: if the program lets it go, it is only scratch space."""

    def __init__(self, storage: UntypedStorage, is_own: bool) -> None:
        self.is_own = is_own
        self.device = storage.device
        self._weak = StorageWeakRef(storage)  # also keeps the storage's identity from being used again
        self._held = None if is_own else storage
        self._aliases = aliases_of(storage)
        self._aliases.is_in_graph |= is_own

    def living(self) -> UntypedStorage | None:
        storage = UntypedStorage._new_with_weak_ptr(self._weak.cdata)
        return self._aliases.any() if storage is None else storage


@dataclass(frozen=True)
class View:
    """A tensor as a kernel sees it. Views need no steps of their own, since each use is described in full."""

    buffer: Buffer
    dtype: torch.dtype
    geometry: tuple[int, torch.Size, tuple[int, ...]]
    is_conj: bool
    is_neg: bool


def _geometry(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


class Buffers:
    """Those that one capture has met."""

    def __init__(self) -> None:
        self._known: dict[int, Buffer] = {}
        self._before: dict[Buffer, Tensor] = {}

    def knows(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._known

    def view(self, tensor: Tensor, is_own: bool = False) -> View:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._known:
            self._known[storage._cdata] = Buffer(storage, is_own)
        return View(self._known[storage._cdata], tensor.dtype, _geometry(tensor), tensor.is_conj(), tensor.is_neg())

    def before_writing(self, tensor: Tensor) -> None:
        buffer, storage = self.view(tensor).buffer, tensor.untyped_storage()
        if not buffer.is_own and buffer not in self._before:
            self._before[buffer] = _on_host(storage).clone()

    def undo(self) -> None:
        """The card runs nothing while it captures. Here kernels ran, to learn shapes, so their work is taken back."""
        for buffer in self._known.values():
            if buffer.is_own and (storage := buffer.living()) is not None:
                _on_host(storage).zero_()
        while self._before:  # the latest first, since two storages may stand on the same bytes
            buffer, before = self._before.popitem()
            if (storage := buffer.living()) is not None:
                count = min(len(before), storage.nbytes())
                _on_host(storage)[:count].copy_(before[:count])


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _on_host(storage: UntypedStorage) -> Tensor:
    return _as_bytes(storage) if storage.device.type == "cpu" else on_host([_as_bytes(storage)])[0]


class Memory:
    """Where the buffers are during one replay."""

    def __init__(self) -> None:
        self._scratch: dict[Buffer, UntypedStorage] = {}

    def tensor(self, view: View) -> Tensor:
        if (storage := self._find(view.buffer)) is None:
            storage = self._scratch[view.buffer] = UntypedStorage(0, device=view.buffer.device)  # set_ grows it
        tensor = tensor_on(storage, view.dtype, *view.geometry)
        torch._C._set_conj(tensor, view.is_conj)
        torch._C._set_neg(tensor, view.is_neg)
        return tensor

    def store(self, view: View, result: Tensor) -> None:
        storage, source = self._find(view.buffer), result.untyped_storage()
        is_alike = _geometry(result) == view.geometry
        if is_alike and storage is None:
            self._scratch[view.buffer] = source
        elif is_alike and storage is not None and storage.nbytes() == source.nbytes():
            _as_bytes(storage).copy_(_as_bytes(source))
        else:
            self.tensor(view).copy_(result)

    def release(self, buffer: Buffer) -> None:
        self._scratch.pop(buffer, None)

    def _find(self, buffer: Buffer) -> UntypedStorage | None:
        return self._scratch[buffer] if buffer in self._scratch else buffer.living()
