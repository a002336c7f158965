"""Which operator calls make the host wait for the card."""

from __future__ import annotations

from typing import Any

import torch

from drynpu.ascend.rules import limits

# Their result is a Python value, or has a shape that depends on the data.
_READ_BY_THE_HOST = frozenset(
    [
        "_local_scalar_dense",
        "equal",
        "allclose",
        "nonzero",
        "masked_select",
        "bincount",
        "_unique",
        "_unique2",
        "unique_dim",
        "unique_consecutive",
        "unique_dim_consecutive",
    ]
)


def transfer(name: str, arguments: dict[str, Any]) -> torch.Tensor | None:
    """The source, if this is a copy between the host and a card."""
    if name == "copy_":
        source, target = arguments["src"], arguments["self"].device
    elif name == "_to_copy":
        source, target = arguments["self"], arguments.get("device") or arguments["self"].device
    else:
        return None
    return source if isinstance(source, torch.Tensor) and {source.device.type, target.type} == {"cpu", "npu"} else None


def why_it_waits(name: str, arguments: dict[str, Any]) -> str | None:
    """For an aten operator with an argument on a card."""
    if (source := transfer(name, arguments)) is not None:
        # torch's composites move a number to the device this way, where the card's kernels take it as it is.
        is_number = source.is_cpu and source.dim() == 0
        if arguments.get("non_blocking") or is_number or not source.numel():
            return None
        return f"a blocking copy {'from' if source.is_cpu else 'to'} the host"
    if name in _READ_BY_THE_HOST:
        return "reading a tensor's value" if name == "_local_scalar_dense" else name
    if name == "index" and any(index is not None and index.dtype == torch.bool for index in arguments["indices"]):
        return "indexing with a mask" if arguments["self"].is_npu else None
    if name == "repeat_interleave" and arguments.get("output_size") is None:
        return "repeat_interleave without output_size"
    if any(limit.rule == "host-fallback" for limit in limits().get(name.removesuffix("_"), ())):
        return f"{name}, which runs on the host,"
    return None
