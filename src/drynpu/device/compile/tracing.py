"""While a graph is traced, swaps the operators that a level or a rule governs for twins that run on the device.

That is before any decomposition, fusion or merging of equal nodes, and a backward graph is traced with its
forward, so nothing later can lose the level. A rule is met when its twin runs, so also from the disk caches.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch._ops import OpOverload

from drynpu.determinism import levels
from drynpu.determinism.operators import first_level_on_device
from drynpu.device.compile.opaque import tensors_in, twin_of
from drynpu.device.rules import screen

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
    on_card = [tensor for tensor in tensors_in((args, kwargs)) if tensor.device.type == "npu"]
    if not (on_card and isinstance(op, OpOverload) and op.namespace == "aten"):
        return None
    if state.for_inductor and screen.is_watched(op, on_card, kwargs):
        if not _has_twin(op, args):
            screen.judge_now(op, on_card)
            return None
    elif not (_is_governed(op, on_card, level) and _has_twin(op, args)):
        return None
    return twin_of(op), {**kwargs, "npu_level": level}


def _is_governed(op: OpOverload, on_card: list[torch.Tensor], level: int) -> bool:
    first_level = first_level_on_device(op)
    if first_level is None or (state.for_inductor and level < first_level):
        return False
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in on_card)


def _has_twin(op: OpOverload, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return all(index.dtype not in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    # Their results cannot be traced through a twin, or are random anyway. Attention is tagged for its dropout.
    if op._schema.is_mutable or (_UNSUITED.intersection(op.tags) and "attention" not in op.name()):
        return False
    # A number can stand for a tensor only in torch's own operators.
    return all(
        isinstance(value, torch.Tensor) or not isinstance(argument.type, torch.TensorType)
        for argument, value in zip(op._schema.arguments, args, strict=False)
    )
