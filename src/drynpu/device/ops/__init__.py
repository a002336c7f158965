"""The vendor's own operators, one family a module. Each is a plan, which validates, and a plain formula.

Formulas compute with aten operators on the npu tensors, so that they obey the deterministic level.
"""

from __future__ import annotations

from typing import Any

import torch

from drynpu.ascend.dtypes import DTYPE_CONSTANTS
from drynpu.ascend.other_chips import OTHER_CHIPS
from drynpu.device import missing
from drynpu.device.ops import (  # noqa: F401  (a family records its operators when it is imported)
    activations,
    adamw,
    dispatch,
    dropout,
    formats,
    grouped_matmul,
    loss,
    norms,
    permute,
    quant_matmul,
    quantize,
    rotary,
    routing,
)
from drynpu.device.ops.attention import inference, training  # noqa: F401
from drynpu.device.ops.registry import OPERATORS


def register() -> None:
    """Called at boot."""
    for operator in OPERATORS.values():
        dispatch.install(operator)


def exports() -> dict[str, Any]:
    """What `torch_npu` holds of this package, once it is registered."""
    return {
        **DTYPE_CONSTANTS,
        **{name: missing.only_on(chips, f"torch_npu.{name}") for name, chips in OTHER_CHIPS.items()},
        **{operator.name: getattr(torch.ops.npu, operator.name) for operator in OPERATORS.values()},
        "get_npu_format": formats.get_npu_format,
    }
