"""Copies a call's arguments with their tensors on another device."""

from __future__ import annotations

import copy
from typing import Any

import torch

from drynpu.consistency.worker.facts import tensors_in, unobserved


def moved(value: Any, device: str, integers_too: bool = True) -> Any:
    """Tensors keep their layout in memory, which as_strided and its kin depend on, and go on sharing it."""
    storages: dict[int, torch.Tensor] = {}

    def storage_of(storage: torch.UntypedStorage, place: str) -> torch.UntypedStorage:
        if storage._cdata not in storages:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            storages[storage._cdata] = whole.to(place, copy=True)
        return storages[storage._cdata].untyped_storage()

    def tensor_of(tensor: Any) -> Any:
        if isinstance(tensor, torch.UntypedStorage):
            return storage_of(tensor, device)
        place = device if integers_too or tensor.dtype not in (torch.int32, torch.int64) else "cpu"
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            made = tensor.detach().to(place, copy=True)
        else:
            made = torch.empty(0, dtype=tensor.dtype, device=place)
            made.set_(
                storage_of(tensor.untyped_storage(), place), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            torch._C._set_conj(made, tensor.is_conj())
            torch._C._set_neg(made, tensor.is_neg())
        if type(tensor) is torch.Tensor:
            made.requires_grad_(tensor.requires_grad)
        else:
            made = torch.Tensor._make_subclass(type(tensor), made, tensor.requires_grad)
        vars(made).update(vars(tensor))
        if tensor.is_leaf and tensor.grad is not None:
            made.grad = tensor_of(tensor.grad)
        return made

    with unobserved(), torch.no_grad():
        return copy.deepcopy(value, {id(tensor): tensor_of(tensor) for tensor in tensors_in(value)})
