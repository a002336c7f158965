"""Rewriting a call's arguments from CUDA's names to the card's.

As the vendor's does, it goes by the text: any positional string that holds "cuda" changes, a file's name included.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from drynpu.npu.profiler.messages import warn
from drynpu.npu.profiler.options import _ExperimentalConfig

Function = Callable[..., Any]
_DEVICE_KEYWORDS = ("device", "device_type", "map_location", "device_id")


def on_npu(value: Any, integers_too: bool = False) -> Any:
    if isinstance(value, str):
        return value.replace("cuda", "npu") if "cuda" in value else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu" if value.index is None else f"npu:{value.index}")
    if integers_too and isinstance(value, int) and not isinstance(value, bool):
        return f"npu:{value}"
    if isinstance(value, dict):
        return {_text_on_npu(key): _text_on_npu(item) for key, item in value.items()}
    return value


def _text_on_npu(value: Any) -> Any:
    return on_npu(value) if isinstance(value, str) else value


def converting_devices(function: Function) -> Function:
    # Elsewhere a positional integer is a size or a value.
    integers_too = function.__name__ in ("to", "to_empty")

    @wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        for name in _DEVICE_KEYWORDS:
            if name in kwargs:
                kwargs[name] = on_npu(kwargs[name], integers_too=True)
        if isinstance(kwargs.get("device_ids"), (list, tuple)):
            kwargs["device_ids"] = type(kwargs["device_ids"])(map(on_npu, kwargs["device_ids"]))
        return function(*[on_npu(value, integers_too) for value in args], **kwargs)

    return convert


def converting_backends(function: Function) -> Function:
    def on_hccl(value: Any) -> Any:
        return on_npu(value).replace("nccl", "hccl") if type(value) is str else value

    @wraps(function)
    def convert(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = on_hccl(kwargs["backend"])
        return function(*map(on_hccl, args), **kwargs)

    return convert


def dropping_cuda_config(profile: Function) -> Function:
    @wraps(profile, updated=())
    def convert(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(kwargs.get("experimental_config"), _ExperimentalConfig | None):
            warn("transfer_to_npu dropped experimental_config, which is CUDA's. Use torch_npu.profiler's.")
            del kwargs["experimental_config"]
        return profile(*args, **kwargs)

    return convert


def converting_class(original: Any) -> Any:
    """A subclass of a C++ class of torch's that takes CUDA's names, and counts the original's objects as its own."""

    def is_instance(cls: type, instance: object) -> bool:
        return isinstance(instance, original) if cls is proxy else type.__instancecheck__(cls, instance)

    def is_subclass(cls: type, subclass: type) -> bool:
        return issubclass(subclass, original) if cls is proxy else type.__subclasscheck__(cls, subclass)

    checks = {"__instancecheck__": is_instance, "__subclasscheck__": is_subclass}
    metaclass = type(f"{original.__name__}Meta", (type(original),), checks)
    # Under torch's name, so that a pickle finds the class with or without the transfer.
    members = {"__new__": converting_devices(original.__new__), "__module__": "torch", "__doc__": original.__doc__}
    proxy = metaclass(original.__name__, (original,), members)
    return proxy
