"""While a graph is traced, swaps the operators that a level governs for twins that carry the level.

That is before any decomposition, fusion or merging of equal nodes, and a backward graph is traced with its
forward, so nothing later can lose the level.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch._ops import OpOverload

from drynpu.determinism import levels
from drynpu.determinism.operators import first_level_on_device
from drynpu.device.compile.opaque import tensors_in, twin_of

_UNSUITED = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}


class _State(threading.local):
    for_inductor = False


state = _State()


def substitute(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[OpOverload, dict[str, Any]] | None:
    """The twin to trace in place of `op`, with its keyword arguments."""
    # Other backends run operators on the device, at the level that the guard holds; only scopes get lost.
    if not (state.for_inductor or (levels.scope_depth() and torch._guards.TracingContext.try_get())):
        return None
    level = levels.current_level()
    first_level = first_level_on_device(op) if isinstance(op, OpOverload) else None
    if first_level is None or (state.for_inductor and level < first_level):
        return None
    on_card = [tensor for tensor in tensors_in((args, kwargs)) if tensor.device.type == "npu"]
    if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in on_card):
        return None
    # Their results cannot be traced through a twin, or are random anyway. Attention is tagged for its dropout.
    if _UNSUITED.intersection(op.tags) and "attention" not in op.name():
        return None
    # A number can stand for a tensor only in torch's own operators.
    for argument, value in zip(op._schema.arguments, args, strict=False):
        if isinstance(argument.type, torch.TensorType) and not isinstance(value, torch.Tensor):
            return None
    return twin_of(op), {**kwargs, "npu_level": level}
