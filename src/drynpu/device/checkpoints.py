"""Checkpoints that the vendor's package wrote before its release 2.1."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from drynpu.device import core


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
