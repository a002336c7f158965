"""DLPack for npu tensors. A capsule holds an address, so it keeps those bytes and their storage may not move."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing.reductions import SharedCache, StorageWeakRef

from drynpu import enforce
from drynpu.patching import require
from drynpu.state import borrowed

FEATURE = "DLPack for npu tensors"

_exports: Any = SharedCache()  # by address, the storage that a capsule keeps alive


def exporting(to_dlpack: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(to_dlpack)
    def export(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_plain(tensor):
            if str(tensor.dtype).startswith("torch.float8"):
                detail, cure = "float8 types are not supported by dlpack", "Export tensor.view(torch.uint8)."
                enforce.refuse("adapter-dtype", operator="to_dlpack", detail=detail, cure=cure)
            source, tensor = tensor.untyped_storage(), borrowed._weak_ref_tensor(tensor)
            vars(tensor.untyped_storage())["_source"] = source
            _exports[tensor.data_ptr()] = StorageWeakRef(tensor.untyped_storage())
        return to_dlpack(tensor, *args, **kwargs)

    return export


def importing(from_dlpack: Callable[[Any], torch.Tensor]) -> Callable[[Any], torch.Tensor]:
    """A capsule that comes back to torch becomes a view of its source's storage, and so goes where that goes."""

    @functools.wraps(from_dlpack)
    def view(capsule: Any) -> torch.Tensor:
        tensor = from_dlpack(capsule)
        if not _is_plain(tensor):
            return tensor
        if (export := _exported_at(tensor.data_ptr())) is not None:
            source = vars(export)["_source"]
            offset, rest = divmod(tensor.data_ptr() - export.data_ptr(), tensor.itemsize)
            if source.data_ptr() == export.data_ptr() and source.device == tensor.device and not rest:
                return borrowed.tensor_on(source, tensor.dtype, offset, tensor.shape, tensor.stride())
        borrowed.note_address(tensor.untyped_storage())
        return tensor

    return view


def naming_the_device(torchs_own: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    @functools.wraps(torchs_own)
    def dlpack_device(self: torch.Tensor) -> Any:
        if not self.is_npu:  # type: ignore[attr-defined]
            return torchs_own(self)
        require(FEATURE)
        return torch.utils.dlpack.DLDeviceType.kDLExtDev, self.device.index

    return dlpack_device


def _exported_at(address: int) -> Any:
    known = _exports.get(address)
    return known and torch.UntypedStorage._new_with_weak_ptr(known.cdata)


def _is_plain(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.device.type == "npu" and tensor.layout == torch.strided
    return is_dense and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) and tensor.numel() > 0
