"""What the vendor's checkpoints hold beyond torch's: a description of each storage, and a format from before 2.1."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from drynpu import core, enforce
from drynpu.guard import stand_ins

_legacy_rule = ContextVar("legacy_rule", default="legacy-save")


def describe_storage(tensor: torch.Tensor) -> dict[str, bool]:
    """The metadata from which a card restores a layout. The bytes are in base layout, so loading here needs none."""
    if not torch._C._has_storage(tensor):
        return {}
    storage = tensor.untyped_storage()
    if storage.device.type != "npu" or not storage.nbytes():
        return {}
    # It describes the whole storage, so a view of a part calls it a flat array.
    elements = storage.nbytes() // tensor.element_size()
    sizes = list(tensor.shape) if tensor.is_contiguous() and tensor.numel() == elements else [elements]
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    layout = {4: "NCHW", 5: "NCDHW"}.get(len(sizes), "ND")
    lists = {"base_sizes_": sizes, "base_strides_": strides, "storage_sizes_": sizes}
    keys = ["/".join(map(str, [name, *numbers, ""])) for name, numbers in lists.items()]
    return dict.fromkeys([*keys, f"origin_format_/{layout}", f"npu_format_/{layout}"], True)


def marking_pickles(legacy_save: Callable[..., None]) -> Callable[..., None]:
    """torch also pickles a storage by saving it in this format."""

    @wraps(legacy_save)
    def save(obj: Any, *args: Any) -> None:
        token = _legacy_rule.set("pickled-tensor" if torch.is_storage(obj) else "legacy-save")
        try:
            legacy_save(obj, *args)
        finally:
            _legacy_rule.reset(token)

    return save


def _write_file(self: torch.UntypedStorage, *args: Any) -> None:
    """How the legacy format writes a storage."""
    if self.device.type == "npu" and self.nbytes():
        enforce.refuse(_legacy_rule.get())
    torch._C.StorageBase._write_file(self, *args)  # type: ignore[attr-defined]


def refuse_stand_ins() -> None:
    """In a run with true values."""
    stand_ins.open_safetensors(shapes_only=False)
    # safetensors calls this too, which covers a `safe_open` that was imported before torch.
    map_file = torch.UntypedStorage.from_file

    def from_file(filename: str, *args: Any, **kwargs: Any) -> Any:
        stand_ins.refuse(filename)
        return map_file(filename, *args, **kwargs)

    torch.UntypedStorage.from_file = staticmethod(from_file)  # type: ignore[method-assign]


def _rebuild_npu_tensor(
    storage: Any,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: Any,
    npu_storage_info: Any,
) -> torch.Tensor:
    """The bytes are in base layout whichever format `npu_storage_info` names, so it changes no value."""
    core.notice_once("This file stores its weights in an old format. Save it again with torch 2.1 or newer.")
    tensor = torch._utils._rebuild_tensor(storage, storage_offset, size, stride)
    if not _is_loading_to_cpu():
        tensor = tensor.to("npu")
    tensor.requires_grad = requires_grad
    tensor._backward_hooks = backward_hooks
    return tensor  # type: ignore[no-any-return]


_rebuild_npu_tensor.__module__ = "torch_npu.utils.storage"  # the name that the files hold


def _is_loading_to_cpu() -> bool:
    """Such files tag every storage `cpu`, so only the running torch.load knows what was asked for."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(torch.serialization) and frame.f_code.co_name == "load"):
        frame = frame.f_back
    location = frame.f_locals["map_location"] if frame else None
    return isinstance(location, str | torch.device) and torch.device(location).type == "cpu"
