"""The legacy classes: `torch.npu.FloatTensor`, `torch.npu.FloatStorage` and their kin."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.storage import _LegacyStorage

from drynpu import core

_DTYPES = {
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Bool": torch.bool,
    "BFloat16": torch.bfloat16,
}


class _TensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_npu = True
    is_cuda = is_sparse = False

    def __instancecheck__(cls, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return (value.device.type, value.dtype, value.layout) == ("npu", cls.dtype, cls.layout)

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        core.notice_once(
            "The torch.npu.*DtypeTensor constructors are no longer recommended: "
            "use torch.tensor(data, dtype=..., device='npu')."
        )
        return torch.empty(0, dtype=cls.dtype, device="npu").new(*args, **kwargs)

    def __repr__(cls) -> str:
        return f"<class {cls.__name__!r}>"


class _Storage(_LegacyStorage):
    @classmethod
    def from_buffer(cls, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError("from_buffer: Not available for NPU storage")


# Tensor.type(cls) reads the device from the class's name, and TypedStorage from its module.
TENSOR_TYPES = {
    f"{name}Tensor": _TensorType(f"torch.npu.{name}Tensor", (), {"dtype": dtype, "__module__": "torch.npu"})
    for name, dtype in _DTYPES.items()
}
STORAGE_TYPES: dict[str, Any] = {
    f"{name}Storage": type(
        f"{name}Storage", (_Storage,), {"dtype": dtype, "_dtype": dtype, "__module__": "torch_npu.npu"}
    )
    for name, dtype in _DTYPES.items()
}
