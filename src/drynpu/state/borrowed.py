"""Tensors and storages on memory that is not their own, and so is not charged to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from drynpu import core
from drynpu.state.devices import DeviceLike, checked_index
from drynpu.state.lifecycle import _lazy_init

_on_addresses: list[StorageWeakRef] = []  # the storages that were made from a bare address


@dataclass
class Aliases:
    """The other storages on one storage's bytes. A graph keeps this, to find the bytes after that one has gone."""

    weak: list[StorageWeakRef] = field(default_factory=list)
    is_in_graph: bool = False
    sent: torch.UntypedStorage | None = None  # for a graph's sake: other processes may still read what it writes
    move: tuple[int, int] | None = None  # the addresses before and after the first send

    def any(self) -> torch.UntypedStorage | None:
        return next(iter(_living(self.weak)), self.sent)


def aliases_of(storage: torch.UntypedStorage) -> Aliases:
    found: Aliases = vars(storage).setdefault("_aliases", Aliases())
    return found


def note_address(storage: torch.UntypedStorage) -> None:
    _living(_on_addresses)
    _on_addresses.append(StorageWeakRef(storage))


def can_move(storage: torch.UntypedStorage) -> bool:
    """Whether no other storage stands on its bytes."""
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    others = _living(aliases_of(storage).weak) + _living(_on_addresses)
    return not any(other.data_ptr() < end and start < other.data_ptr() + other.nbytes() for other in others)


def _living(references: list[StorageWeakRef]) -> list[torch.UntypedStorage]:
    references[:] = [reference for reference in references if not reference.expired()]
    storages = (torch.UntypedStorage._new_with_weak_ptr(reference.cdata) for reference in references)
    return [storage for storage in storages if storage is not None]


def attached_storage(device: DeviceLike, attach: Callable[..., None], *arguments: object) -> torch.UntypedStorage:
    _lazy_init()
    storage = torch.UntypedStorage(0, device=torch.device("npu", checked_index(device)))
    attach(storage, *arguments)
    return storage


def tensor_on(
    storage: Any, dtype: torch.dtype, offset: int, size: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


def tensor_like(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return tensor_on(storage, tensor.dtype, int(tensor.storage_offset()), tensor.size(), tensor.stride())


def bytes_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """A storage that keeps the bytes which `storage` has now, even if that one is resized or freed."""
    return attached_storage(storage.device, core.native.attach_weak_alias, storage)


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that does not keep the card's memory allocated."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"_weak_ref_tensor takes a tensor, not {type(tensor).__name__}")
    storage = bytes_of(tensor.untyped_storage())
    aliases = vars(storage)["_aliases"] = aliases_of(tensor.untyped_storage())
    _living(aliases.weak)
    aliases.weak.append(StorageWeakRef(storage))
    return tensor_like(tensor, storage)


def _construct_storage_from_data_pointer(data_ptr: int, device: torch.device, size_bytes: int) -> torch.UntypedStorage:
    """The caller has to keep the memory alive."""
    note_address(storage := attached_storage(device, core.native.attach_address, data_ptr, size_bytes))
    return storage


def _construct_NPU_Tensor_From_Storage_And_Metadata(metadata: dict[str, Any], storage: Any) -> torch.Tensor:
    return tensor_on(storage, metadata["dtype"], metadata["storage_offset"], metadata["size"], metadata["stride"])
