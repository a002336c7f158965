"""How multiprocessing pickles npu tensors and events. Libraries edit the arguments, so they are the vendor's."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import (
    StorageWeakRef,
    reduce_storage,
    reduce_tensor,
    shared_cache,
    storage_from_cache,
)

from drynpu.state import borrowed, ipc
from drynpu.state.devices import DeviceLike, checked_index
from drynpu.state.streams import Event

_PUBLIC_MODULE = "torch_npu.multiprocessing.reductions"

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


def rebuild_npu_event(device: DeviceLike, handle: bytes) -> Event:
    return Event.from_ipc_handle(device, handle)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: Any,
    dtype: torch.dtype,
    storage_device: DeviceLike,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: Any,
    ref_counter_offset: int,
    event_handle: Any,
    event_sync_required: bool,
) -> torch.Tensor:
    card = checked_index(storage_device)
    key = (storage_handle, storage_offset_bytes, card)
    if storage_handle is None or storage_size_bytes == 0:
        storage = torch.empty(0, device=f"npu:{card}").untyped_storage()
    elif (storage := storage_from_cache(storage_cls, key)) is not None:  # views of one storage stay so
        ipc._release_ipc_counter_npu(ref_counter_handle, ref_counter_offset, device=card)
    else:
        place = (card, storage_handle, storage_size_bytes, storage_offset_bytes)
        storage = storage_cls._new_shared_npu(
            *place, ref_counter_handle, ref_counter_offset, event_handle, event_sync_required
        )
        shared_cache[key] = StorageWeakRef(storage)
    tensor = borrowed.tensor_on(storage, dtype, tensor_offset, tensor_size, tensor_stride)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad=requires_grad)
    return tensor.requires_grad_(requires_grad)


# Libraries allow these names in their unpicklers, and replace them there.
rebuild_npu_event.__module__ = rebuild_npu_tensor.__module__ = _PUBLIC_MODULE


def _npu_reduce_event(event: Event) -> Reduced:
    handle = event.ipc_handle()
    return importlib.import_module(_PUBLIC_MODULE).rebuild_npu_event, (event.device, handle)


def _npu_reduce_tensor(tensor: torch.Tensor) -> Reduced:
    is_dense = tensor.device.type == "npu" and tensor.layout == torch.strided and not tensor.is_nested
    # torch refuses a result of autograd, and comes back here with the parts of a sparse tensor.
    if not is_dense or (tensor.requires_grad and not tensor.is_leaf):
        return reduce_tensor(tensor)  # type: ignore[no-any-return]
    torch.utils.hooks.warn_if_has_hooks(tensor)
    card, handle, size, offset, *counter_and_event = ipc._share_npu_(tensor.untyped_storage())
    view = (type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset(), torch.TypedStorage, tensor.dtype)
    arguments = (*view, card, handle, size, offset, tensor.requires_grad, *counter_and_event)
    return importlib.import_module(_PUBLIC_MODULE).rebuild_npu_tensor, arguments


def _npu_reduce_storage(storage: Any) -> Reduced:
    if storage.device.type == "npu":
        raise RuntimeError("Cannot pickle NPU storage: send a tensor on it.")
    return reduce_storage(storage)  # type: ignore[no-any-return]
