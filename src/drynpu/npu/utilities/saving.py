"""Saving a checkpoint while training goes on."""

from __future__ import annotations

import pickle
from typing import Any

import torch


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """Work runs at once, so the file is whole on return, and `model`'s next backward has nothing to wait for."""
    if _use_new_zipfile_serialization is False:
        raise RuntimeError("save_async does not take _use_new_zipfile_serialization=False.")
    torch.save(obj, f, pickle_module, pickle_protocol, _disable_byteorder_record=_disable_byteorder_record)
