"""Makes traced code meet the rules that eager code meets: the same ones, at the same lines, at every run.

A traced graph is not the sequence of calls that eager code makes. It has no in-place operators or composites, loses
dead and repeated work, and comes back from a disk cache under other options. So judging and computing are parted.
Each call is judged as it is traced, and a rule that it meets becomes a `drynpu::apply_rule` node, which decides when it
runs. The operators that compute then meet no rule.
"""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.utils import get_current_node
from torch._ops import OpOverload
from torch.fx import GraphModule
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from drynpu import core, enforce, patching
from drynpu.compile import lines
from drynpu.compile.kernel_calls import KernelCall, kernel_calls
from drynpu.core.untraced import untraced
from drynpu.rules import evaluator

# Only the real call can tell, so the device goes on judging these.
_ABOUT_THE_RUN = ("capture-sync", "device-mismatch", "fork-after-init", "out-of-memory")
# These derivatives cannot look at traced values, and so take steps that they do not take eagerly.
_TRACED_ANOTHER_WAY = tuple(
    f"{name}Backward" for name in ("Cumprod", "LinalgHouseholderProduct", "LinalgMatrixExp", "Ormqr", "Prod")
)


class _State(threading.local):
    def __init__(self) -> None:
        self.outer_task: int | None = None  # while AOTAutograd works, the backward pass that it was called from
        self.is_muted = False
        self.met: list[tuple[str, dict[str, Any]]] = []  # and not yet in the graph


_state = _State()


def apply_rule(record: str, in_backward: bool = False) -> None:
    name, facts, line = json.loads(record)
    lines.call_at(line, enforce.refuse, name, **facts)


_library = torch.library.Library("drynpu", "FRAGMENT")
_library.define("apply_rule(str record, bool in_backward) -> ()")
_library.impl("apply_rule", untraced(apply_rule), "CompositeExplicitAutograd")
torch.library.register_fake("drynpu::apply_rule", lambda record, in_backward: None, lib=_library)
APPLY_RULE = torch.fx.node.has_side_effect(torch.ops.drynpu.apply_rule.default)


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, before)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For work that has been judged already, or that eager code does not do."""
    remembered = core.native.remember_verdicts(False)  # or the core would count its notes, unasked
    try:
        with _setting("is_muted", True):
            yield
    finally:
        core.native.remember_verdicts(remembered)


def is_compiling() -> bool:
    """Whether calls are being tried out on fake tensors, for torch.compile."""
    is_under_dynamo = get_current_node() is not None and not torch.compiler.is_exporting()
    return is_under_dynamo or _state.outer_task is not None


def is_tracing() -> bool:
    """Whether AOTAutograd is running the user's graph. Inductor also traces patterns, but keeps no lines then."""
    return _state.outer_task is not None and fx_traceback.has_preserved_node_meta()


def postpone(name: str, facts: dict[str, Any]) -> bool:
    """Whether a rule that was met is not to be decided now."""
    if name in _ABOUT_THE_RUN:
        return False
    if _state.is_muted:
        return True
    if is_tracing():
        _state.met.append((name, facts))
        return True
    # Dynamo and the compilers try calls out. What they make of them is judged when it is traced, or when it runs.
    return is_compiling()


def record(has_line: bool = True) -> None:
    """Puts the rules met so far into the graph that is being traced, if this pass makes one."""
    met, _state.met = _state.met, []
    if met and (mode := get_proxy_mode()):
        in_backward = torch._C._current_graph_task_id() != _state.outer_task
        for name, facts in met:
            arguments = json.dumps([name, facts, lines.being_traced() if has_line else ""], default=str), in_backward
            mode.tracer.create_proxy("call_function", APPLY_RULE, arguments, {}).node.meta["val"] = None


def is_judging() -> bool:
    return is_tracing() and get_proxy_mode() is not None and not (_state.is_muted or core.native.in_kernel())


def judge(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Other operators than torch's always run on the device, which judges them."""
    if op.namespace == "aten" and is_judging():
        with muted():
            calls = kernel_calls(op, args, kwargs)
        judge_calls(calls)


def judge_calls(calls: list[KernelCall]) -> None:
    if (node := torch._C._current_autograd_node()) and node.name().startswith(_TRACED_ANOTHER_WAY):
        return
    for call in calls:
        for rule, facts in evaluator.of_traced(*call, torch._C._current_graph_task_id() != _state.outer_task):
            enforce.refuse(rule, **facts)


def is_watched(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    with muted():
        return any(op.namespace == "aten" and evaluator.of_traced(*call) for call in kernel_calls(op, args, kwargs))


@contextlib.contextmanager
def under_aot_autograd() -> Iterator[None]:
    with _setting("outer_task", torch._C._current_graph_task_id()), _setting("is_muted", False), _setting("met", []):
        yield


def keeping_verdicts(partition: Callable[..., Any]) -> Callable[..., Any]:
    """A partitioner goes by the flow of data, so it would drop these nodes, or put them into both graphs."""

    def partition_around(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        taken: dict[bool, list[Any]] = {False: [], True: []}
        for node in joint.graph.find_nodes(op="call_function", target=APPLY_RULE):
            # A forward pass can call autograd too.
            taken[node.args[1] and node.meta.get("partitioner_tag") != "is_forward"].append(node.args)
            joint.graph.erase_node(node)
        recomputed = (node.target for node in joint.graph.nodes if node.meta.get("recompute"))
        if any(torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) for op in recomputed):
            patching.require(patching.RANDOM_REPLAY)
        halves = partition(joint, *args, **kwargs)
        for half, records in zip(halves, taken.values(), strict=True):
            with half.graph.inserting_before(next(node for node in half.graph.nodes if node.op != "placeholder")):
                for arguments in records:
                    half.graph.call_function(APPLY_RULE, arguments).meta["val"] = None
            if records:
                half.recompile()
        return halves

    return partition_around
