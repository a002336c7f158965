"""Tensors and storages on memory that is not their own, and so is not charged to them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from drynpu.device import core
from drynpu.device.runtime.devices import DeviceLike, checked_index
from drynpu.device.runtime.lifecycle import _lazy_init


def attached_storage(device: DeviceLike, native_function: str, *arguments: int) -> torch.UntypedStorage:
    _lazy_init()
    storage = torch.UntypedStorage(0, device=torch.device("npu", checked_index(device)))
    core.call(native_function, storage._cdata, *arguments)
    return storage


def tensor_on(
    storage: Any, dtype: torch.dtype, offset: int, size: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


def _weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that does not keep the card's memory allocated."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"_weak_ref_tensor takes a tensor, not {type(tensor).__name__}")
    storage = attached_storage(tensor.device, "attach_weak_alias", tensor.untyped_storage()._cdata)
    return tensor_on(storage, tensor.dtype, int(tensor.storage_offset()), tensor.size(), tensor.stride())


def _construct_storage_from_data_pointer(data_ptr: int, device: torch.device, size_bytes: int) -> torch.UntypedStorage:
    """The caller has to keep the memory alive."""
    return attached_storage(device, "attach_address", data_ptr, size_bytes)


def _construct_NPU_Tensor_From_Storage_And_Metadata(metadata: dict[str, Any], storage: Any) -> torch.Tensor:
    return tensor_on(storage, metadata["dtype"], metadata["storage_offset"], metadata["size"], metadata["stride"])
