"""What happens to each operator while a graph is traced: the rules judge it, and a twin may take its place.

That is before any decomposition, fusion or merging of equal nodes, and a backward graph is traced with its
forward, so nothing later can lose a level.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _detect_infra_mode

from drynpu.determinism import levels
from drynpu.determinism.operators import first_level_on_device
from drynpu.device.compile import lines, verdicts
from drynpu.device.compile.opaque import tensors_in, twin_of
from drynpu.device.rules.install import GATED

_TRANSFERS = ("aten::_foreach_copy", "aten::_to_copy", "aten::copy", "prims::device_put")


class _State(threading.local):
    for_inductor = False
    is_judged = False  # the operator in hand is a piece of one that was


state = _State()


def functionalize(mode: Any, dispatch: Callable[[], Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Here operators still come as eager code would call them, in place or to `out`."""
    # Inference mode skips the kernels above autograd.
    if op in core_composites() and verdicts.is_compiling() and _is_on_card(args, kwargs):
        with mode:
            return composite(op, torch._C.DispatchKey.PrivateUse1, *args, **kwargs)
    if not verdicts.is_tracing():
        return dispatch()
    # Subclasses come back as their parts, and plain tensors are functionalization's own work.
    tensors = tensors_in((args, kwargs))
    is_users = any(isinstance(tensor, FunctionalTensor) for tensor in tensors) or not tensors
    if is_users and all(isinstance(tensor, FunctionalTensor) or type(tensor) is Tensor for tensor in tensors):
        _judge(op, args, kwargs)
    return _as_judged(dispatch)


def trace(mode: Any, decompose: Callable[[], Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The results of a twin or of `decompose`, which answers NotImplemented for an operator that is to stay whole."""
    if op in core_composites() and verdicts.is_compiling():  # called by a decomposition, below autograd
        with mode:
            return op.decompose(*args, **kwargs)
    if not (isinstance(op, OpOverload) and op.namespace in ("aten", "prims") and _can_have_twin(op)):
        return decompose()
    is_tracing = verdicts.is_tracing()
    with mode:
        # Some higher-order operators trace their bodies before they are functionalized.
        if is_tracing and not (state.is_judged or _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)):
            _judge(op, args, kwargs)
    if extra := _twins_arguments(op, args, kwargs, is_tracing):
        with mode:
            return twin_of(op, args)(*args, **kwargs, **extra)
    return _as_judged(decompose)


@cache
def core_composites() -> set[OpOverload]:
    """Those for which the core has a kernel of its own, to check its rules."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("AutogradPrivateUse1")) & set(registered("CompositeImplicitAutograd"))
    parts = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    return {getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts}


def composite(op: OpOverload, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the core's kernel, which meets its rules where no graph is in sight."""
    # Where torch has a kernel in Python, only that one takes symbolic shapes.
    if op.name() in GATED and torch._C.DispatchKey.CompositeImplicitAutograd in op.py_kernels:
        if verdicts.is_tracing():
            _judge(op, args, kwargs)
        return op.decompose(*args, **kwargs)
    try:
        return op._op_dk(key, *args, **kwargs)
    finally:
        verdicts.record()


def _as_judged(run: Callable[[], Any]) -> Any:
    before, state.is_judged = state.is_judged, True
    try:
        return run()
    finally:
        state.is_judged = before


def _judge(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if isinstance(op, OpOverload) and _is_on_card(args, kwargs):
        verdicts.judge(op, args, kwargs)
    verdicts.record()


def _is_on_card(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(device.type == "npu" for device in _devices(args, kwargs))


def _devices(args: Any, kwargs: dict[str, Any]) -> set[torch.device]:
    """Any operator takes a scalar from the host."""
    devices = {tensor.device for tensor in tensors_in((args, kwargs)) if tensor.dim() or not tensor.is_cpu}
    return devices | ({torch.device(kwargs["device"])} if kwargs.get("device") else set())


def _can_have_twin(op: OpOverload) -> bool:
    if op.is_view or op._schema.is_mutable or torch.Tag.data_dependent_output in op.tags:
        return False
    return any("Tensor" in str(result.type) for result in op._schema.returns)


def _twins_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any], is_judged: bool) -> dict[str, Any]:
    """Nothing if `op` needs no twin."""
    # Other backends run operators on the device, at the level that the guard holds; only scopes get lost.
    keeps_level = state.for_inductor or bool(levels.scope_depth() and torch._guards.TracingContext.try_get())
    if not ((keeps_level or is_judged) and _is_on_card(args, kwargs)):
        return {}
    level = levels.current_level() if keeps_level else None
    extra = {"npu_level": level, "npu_judged": is_judged}
    if len(_devices(args, kwargs)) > 1 and not kwargs.get("device") and op._schema.name not in _TRANSFERS:
        return {**extra, "npu_line": lines.being_traced()}  # for the device to refuse, unless it takes this mix
    if level is not None and _is_governed(op, args, kwargs, level):
        return extra
    return extra if is_judged and verdicts.is_watched(op, args, kwargs) else {}


def _is_governed(op: OpOverload, args: Any, kwargs: dict[str, Any], level: int) -> bool:
    first_level = first_level_on_device(op)
    if first_level is None or (state.for_inductor and level < first_level):
        return False
    if torch.Tag.dynamic_output_shape in op.tags:
        return False
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in((args, kwargs)))
