"""What happens to each operator while a graph is traced: the rules judge it, and it may be made opaque.

That is before any decomposition, fusion or merging of equal nodes, and a backward graph is traced with its
forward, so nothing later can lose a level.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph
from torch.utils._python_dispatch import _detect_infra_mode
from torch.utils._pytree import tree_map_only

from drynpu import core
from drynpu.compile import layouts, lines, verdicts
from drynpu.compile.kernel_calls import differentiable, eager_calls, kernel_calls
from drynpu.compile.opaque import NAMESPACE, form_of, tensors_in
from drynpu.core.kernel_scope import one_kernel
from drynpu.determinism import levels
from drynpu.determinism.operators import first_level_on_device
from drynpu.rules import evaluator
from drynpu.rules.install import GATED

_TRANSFERS = ("aten::_foreach_copy", "aten::_to_copy", "aten::copy", "prims::device_put")
# The dtypes of the first argument for which generated code fails, or gives another result.
_CONVERTED = {
    "convert:bool-as-bytes": (torch.bool,),
    "convert:float32-inside": (torch.float16, torch.bfloat16),
    "convert:integer-values": (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    "convert:integers-as-floats": (torch.int32,),
}


class _State(threading.local):
    for_inductor = False
    is_judged = False  # the operator in hand is a piece of one that was


state = _State()


def functionalize(mode: Any, dispatch: Callable[[], Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Here operators still come as eager code would call them, in place or to `out`."""
    # Inference mode skips the kernels above autograd. So do export's decompositions, whose casts would keep float64.
    needs_kernel = verdicts.is_compiling() or op is torch.ops.aten.to.dtype
    if needs_kernel and is_core_composite(op) and _is_on_card(args, kwargs):
        with mode:
            return composite(op, torch._C.DispatchKey.PrivateUse1, *args, **kwargs)
    if verdicts.is_compiling() and layouts.cannot_view(op, args):  # which Dynamo has let pass
        with mode:
            return layouts.view_of_a_copy(*args)
    if written := layouts.would_rearrange(op, args, kwargs):
        with mode:
            return _write_through_copies(written, op, args, kwargs)
    if not verdicts.is_tracing():
        return dispatch()
    # Subclasses come back as their parts, and plain tensors are functionalization's own work.
    tensors = tensors_in((args, kwargs))
    is_users = any(isinstance(tensor, FunctionalTensor) for tensor in tensors) or not tensors
    if is_users and all(isinstance(tensor, FunctionalTensor) or type(tensor) is Tensor for tensor in tensors):
        _judge(op, args, kwargs)
    return _as_judged(dispatch)


def trace(mode: Any, decompose: Callable[[], Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The results of an opaque form or of `decompose`, which answers NotImplemented to leave the operator whole."""
    if verdicts.is_compiling() and is_core_composite(op):  # called by a decomposition, below autograd
        with mode:
            return op.decompose(*args, **kwargs)
    if not (isinstance(op, OpOverload) and _can_be_opaque(op)):
        return decompose()
    is_tracing = verdicts.is_tracing()
    with mode:
        # Some higher-order operators trace their bodies before they are functionalized.
        if is_tracing and not (state.is_judged or _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)):
            _judge(op, args, kwargs)
    if extra := _opaque_arguments(mode.tracer.graph, op, args, kwargs, is_tracing):
        with mode:
            return form_of(op, args)(*args, **(kwargs | extra))
    return layouts.decomposed(mode, _as_judged(decompose), op, args, kwargs)


def is_core_composite(op: Any) -> bool:
    """Whether the device has a kernel of its own for one of torch's composites, to check a rule or keep a level."""
    if not (isinstance(op, OpOverload) and op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())):
        return False
    keys = torch._C.DispatchKey.AutogradPrivateUse1, torch._C.DispatchKey.CompositeImplicitAutograd
    return all(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def composite(op: OpOverload, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the core's kernel, which meets its rules where no graph is in sight."""
    # Where torch has a kernel in Python, only that one takes symbolic shapes.
    if op.name() in GATED and torch._C.DispatchKey.CompositeImplicitAutograd in op.py_kernels:
        if verdicts.is_tracing():
            _judge(op, args, kwargs)
            if evaluator.is_settled(op, args, kwargs):
                return one_kernel(op.decompose)(*args, **kwargs)
        return op.decompose(*args, **kwargs)
    try:
        return op._op_dk(key, *args, **kwargs)
    finally:
        verdicts.record()


def by_another_formula(op: OpOverload, formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch traces a few operators by formulas in Python, whose steps and derivatives eager code does not take."""
    is_users = _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None  # and no decomposition's
    if not (is_users and verdicts.is_judging() and _is_on_card(args, kwargs)):
        return formula(*args, **kwargs)
    with verdicts.muted():
        forward, backward = eager_calls(op, args, kwargs)
    verdicts.judge_calls(forward)
    verdicts.record()
    results = one_kernel(formula)(*args, **kwargs)

    def judge_backward(_: Any) -> None:
        verdicts.judge_calls(backward)
        verdicts.record(has_line=False)

    if backward and (outputs := differentiable(results)):
        outputs[0].register_hook(judge_backward)
    return results


def _write_through_copies(written: list[Tensor], op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """A functional `copy_` keeps its target's strides."""
    with verdicts.muted():
        copies = {id(tensor): tensor.clone(memory_format=torch.contiguous_format) for tensor in written}
    args, kwargs = tree_map_only(Tensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs))
    results = op(*args, **kwargs)
    with verdicts.muted():
        originals = {id(copies[id(tensor)]): tensor.copy_(copies[id(tensor)]) for tensor in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), results)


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


def _can_be_opaque(op: OpOverload) -> bool:
    if op.is_view or op._schema.is_mutable or torch.Tag.data_dependent_output in op.tags:
        return False
    return any("Tensor" in str(result.type) for result in op._schema.returns)


def _opaque_arguments(
    graph: Graph, op: OpOverload, args: Any, kwargs: dict[str, Any], is_judged: bool
) -> dict[str, Any]:
    """Nothing if `op` need not be opaque."""
    # Outside a scope, other backends run operators on the device at the level that the guard holds.
    mark = mark if (mark := levels.scope_mark()) and mark.is_functional else None
    if not ((state.for_inductor or mark or is_judged) and _is_on_card(args, kwargs)):
        return {}
    # The body of a higher-order operator gets the level of its call.
    level = {"npu_level": levels.current_level()} if mark and mark.graph is graph else {}
    if op.namespace == NAMESPACE:  # in a body that is traced again
        return level if kwargs.get("npu_level") is None else {}
    if op.namespace not in ("aten", "prims"):
        return {**level, "npu_line": lines.being_traced()} if level and "c10d" not in op.namespace else {}
    extra = {**level, "npu_judged": is_judged}
    if len(_devices(args, kwargs)) > 1 and not kwargs.get("device") and op._schema.name not in _TRANSFERS:
        return {**extra, "npu_line": lines.being_traced()}  # for the device to refuse, unless it takes this mix
    # In a scope below the level in force, Inductor may do as it likes, but the device's kernel needs telling.
    if state.for_inductor or mark:
        governing = levels.current_level() if state.for_inductor else levels.HIGHEST_LEVEL
        if _is_governed(op, args, kwargs, governing):
            return extra
    if state.for_inductor and _is_converted(op, args, kwargs):
        return extra
    return extra if is_judged and verdicts.is_watched(op, args, kwargs) else {}


def _is_converted(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the card takes this call only because the device converts it for the CPU's kernel."""
    with verdicts.muted():
        calls = kernel_calls(op, args, kwargs)
    return any(
        call.args[0].dtype in _CONVERTED[row.effect]
        for call in calls
        for row in core.profile().rows.get(call.op.name().removeprefix("aten::"), ())
        if row.effect in _CONVERTED
    )


def _is_governed(op: OpOverload, args: Any, kwargs: dict[str, Any], level: int) -> bool:
    if level == 0:
        return False
    with verdicts.muted():
        calls = [(op, args, kwargs), *kernel_calls(op, args, kwargs)]
    return any(level >= first for call in calls if (first := first_level_on_device(*call)))
