"""Operators that compute and communicate in one kernel on the card. Here each is its formula around an hccl call.

They are apart from the registry, whose every operator runs in a single process.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drynpu import ascend
from drynpu.device.untraced import untraced

_LINES = Path(ascend.__file__).with_name("communicating_operators.txt").read_text(encoding="utf-8").splitlines()
_SCHEMAS = {line.partition("(")[0]: line for line in _LINES if not line.startswith("#")}
_library = torch.library.Library("npu", "FRAGMENT")


@cache
def _kernels(name: str) -> Any:
    """Imported at the first call, to keep the start quick."""
    from drynpu.device.ops.communicating import experts, matmuls
    from drynpu.device.ops.kernels import Kernels
    from drynpu.device.ops.registry import Operator

    plan, formula = (experts.OPERATORS | matmuls.OPERATORS)[name]
    return Kernels(Operator(name, formula, plan, limits="", backward=None, host_arguments=(), detour=None))


def _kernel(name: str, role: str) -> Callable[..., Any]:
    return untraced(lambda *args, **kwargs: getattr(_kernels(name), role)(*args, **kwargs))


def register() -> None:
    for name, schema in _SCHEMAS.items():
        _library.define(schema)
        _library.impl(name, _kernel(name, "device"), "PrivateUse1")
        _library.impl(name, _kernel(name, "autograd"), "Autograd", with_keyset=True)
        torch.library.register_fake(f"npu::{name}", _kernel(name, "fake"), lib=_library)


def exports() -> dict[str, Any]:
    return {name: getattr(torch.ops.npu, name) for name in _SCHEMAS}
