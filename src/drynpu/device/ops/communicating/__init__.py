"""Operators that compute and communicate in one kernel on the card. Here each is its formula around an hccl call.

They are apart from the registry, whose every operator runs in a single process.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import torch

from drynpu import ascend
from drynpu.ascend.operators import Schema
from drynpu.device.ops import define

_LINES = Path(ascend.__file__).with_name("communicating_operators.txt").read_text(encoding="utf-8").splitlines()
_SCHEMAS = [Schema("kernel", line) for line in _LINES if not line.startswith("#")]


@cache
def _kernels(name: str) -> Any:
    """Imported at the first call, to keep the start quick."""
    from drynpu.device.ops.communicating import experts, matmuls
    from drynpu.device.ops.kernels import Kernels
    from drynpu.device.ops.registry import Operator

    plan, formula = (experts.OPERATORS | matmuls.OPERATORS)[name]
    return Kernels(Operator(name, formula, plan, limits="", backward=None, host_arguments=(), detour=None))


def register() -> None:
    for schema in _SCHEMAS:
        define(schema, _kernels)


def exports() -> dict[str, Any]:
    return {schema.name: getattr(torch.ops.npu, schema.name) for schema in _SCHEMAS}
