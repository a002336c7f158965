"""`Module.npu` and `Module.to`, which the vendor replaces."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from drynpu import enforce
from drynpu.ops.formats import cast_weight


def npu(self: nn.Module, device: Any = None) -> nn.Module:
    """Moves the parameters and buffers to the card with this index."""
    if isinstance(device, str | torch.device):
        detail = f"device() argument 'index' must be int, not {type(device).__name__}"
        enforce.refuse(
            "vendor-signature", operator="Module.npu", detail=detail, cure="Pass an index, or use .to(device)."
        )
    else:
        device = torch.device("npu") if device is None else torch.device("npu", device)
    cast_weight(self, device)
    return self._apply(lambda tensor: tensor.npu(device))  # type: ignore[no-any-return]


def moving_as_the_vendor(to: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    """There a memory format reaches only 4-D tensors, and weights are cast to the formats that the switches ask for."""

    @wraps(to)
    def move(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        cast_weight(self, device)
        if memory_format is None:
            return to(self, *args, **kwargs)

        def convert(tensor: Tensor) -> Tensor:
            takes_format = tensor.dim() == 4 or (tensor.dim() == 5 and tensor.device.type != "npu")
            return tensor.to(memory_format=memory_format) if takes_format else tensor

        return to(self, device, dtype, non_blocking)._apply(convert)  # type: ignore[no-any-return]

    return move
