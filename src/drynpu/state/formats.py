"""The format of each storage, such as NZ. It is a label: the bytes stay in base layout."""

from __future__ import annotations

from enum import IntEnum

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from drynpu import core

LABEL = "_npu_format"  # the attribute of a storage that holds it
_INTERNAL = ("FRACTAL", "NC1HWC0", "NDC1HWC0", "NDHWC")


def set_format(tensor: Tensor, label: IntEnum) -> None:
    was_internal = internal_format_of(tensor)
    setattr(tensor.untyped_storage(), LABEL, label)
    if was_internal or internal_format_of(tensor):
        core.native.set_internal_format(tensor.untyped_storage(), bool(internal_format_of(tensor)))


def internal_format_of(tensor: Tensor) -> str:
    """Its name, or nothing for a base format."""
    is_real = tensor.device.type == "npu" and not tensor.is_sparse and not is_fake(tensor)
    name: str = getattr(getattr(tensor.untyped_storage(), LABEL, None), "name", "") if is_real else ""
    return name if name.startswith(_INTERNAL) else ""
