"""Turns a graph of npu operators into the same graph on the host, for Inductor's CPU backend."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from drynpu import compat
from drynpu.compile import layouts, lines, opaque, verdicts
from drynpu.compile.opaque import HOST, card_of, tensors_in
from drynpu.core.aliases import on_card, on_host
from drynpu.determinism import scope
from drynpu.determinism.operators import TREATMENTS, Treatment
from drynpu.state import ipc

# The card; the positions of the inputs and of the outputs that are on it; the pairs of output and input that are one
# tensor; and the rules that the graph meets. Plain tuples, because it is hashed into the cache key and pickled.
Placement = tuple[int, tuple[int, ...], tuple[int, ...], tuple[tuple[int, int], ...], tuple[str, ...]]

_MATRIX_WORK = (Treatment.PRODUCT, Treatment.PRODUCT_PLUS_BIAS, Treatment.CONVOLUTION)
_KEEPING_RANDOM_STATE = ("run_and_save_rng_state", "run_with_rng_state")
_COMPILED_NAMESPACES = ("aten", "prims", "inductor")
_CPU = torch.device("cpu")
_CLONE = torch.ops.aten.clone.default


def cards_used(graph: Graph) -> set[int]:
    cards = {card_of(tensor) for node in graph.nodes for tensor in tensors_in(_value(node))} - {HOST}
    return cards or ({0} if _records(graph) else set())


def obstacle(graph_module: GraphModule) -> str | None:
    """The first operator that cannot be moved to the host."""
    for node in graph_module.graph.nodes:
        target = node.args[1] if node.target in (scope.call_at_level, scope.write_at_level) else node.target
        if isinstance(target, HigherOrderOperator) and target.name() not in _KEEPING_RANDOM_STATE:
            return str(target.name())
        if not isinstance(target, OpOverload):
            continue
        changes_storage = target.overloadpacket.__name__ in ("set_", "resize_", "resize_storage_bytes_")
        aliases = target._schema.is_mutable or target.is_view
        if changes_storage or (_stays_on_card(node) and (aliases or node.meta.get("unbacked_bindings"))):
            return str(target.name())
    return None


def retarget(graph_module: GraphModule, level: int) -> tuple[GraphModule, Placement]:
    graph, copies, constants = Graph(), dict[Node, Node](), {}
    for node in graph_module.graph.nodes:
        if node.target is getattr(getattr(torch.ops._c10d_functional, "wait_tensor", None), "default", False):
            copies[node] = copies[node.args[0]]  # a collective's opaque form has waited
            continue
        if node.target is verdicts.APPLY_RULE:
            continue
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.op == "get_attr":
            constant = operator.attrgetter(node.target)(graph_module)
            with _disable_current_modes():
                constants[node.target] = constant.cpu() if isinstance(constant, Tensor) else constant
        elif node.op == "call_function":
            _move_call(node, copy, level)
        if "val" in node.meta:
            copy.meta["val"] = tree_map_only(Tensor, as_on_host, node.meta["val"])
        if _may_lose_its_layout(node):
            copies[node] = graph.call_function(_CLONE, (copy,), {"memory_format": torch.contiguous_format})
            copies[node].meta.update(copy.meta, val=as_on_host(node.meta["val"].clone()))
    moved = GraphModule(constants, graph)
    moved.meta.update(graph_module.meta)
    return moved, _placement(graph_module.graph)


def as_on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor on the same storage, fake or real: Inductor reads aliasing from it."""
    if card_of(tensor) == HOST:
        return tensor
    if not isinstance(tensor, FakeTensor):
        return on_host([tensor])[0]
    with in_kernel_invocation_manager(tensor.fake_mode):
        return FakeTensor(tensor.fake_mode, torch.ops.aten.alias.default(tensor).detach(), _CPU)


def run_on_host(run: Any, placement: Placement, inputs: list[Any]) -> list[Any]:
    """Calls compiled code, which empties `inputs` so that it can free them as it goes."""
    card, input_positions, output_positions, passed_through, records = placement
    for record in records:
        verdicts.apply_rule(record)
    originals = [inputs[source] for _, source in passed_through]
    with ipc.left_in_place(inputs, input_positions):
        _replace(inputs, input_positions, on_host)
        outputs = list(run(inputs))
    _replace(outputs, output_positions, on_card, card)
    for (position, _), original in zip(passed_through, originals, strict=True):
        # The same tensor keeps its version counter. Inductor may have saved a copy in another layout instead.
        output = outputs[position]
        unchanged = output.data_ptr() == original.data_ptr() and output.stride() == original.stride()
        outputs[position] = original if unchanged else on_card([output], card)[0]
    return outputs


def _replace(values: list[Any], positions: Sequence[int], convert: Any, *arguments: int) -> None:
    for position, value in zip(positions, convert([values[i] for i in positions], *arguments), strict=True):
        values[position] = value


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def _records(graph: Graph) -> tuple[str, ...]:
    return tuple(node.args[0] for node in graph.find_nodes(op="call_function", target=verdicts.APPLY_RULE))


def _placement(graph: Graph) -> Placement:
    def is_on_card(node: Any) -> bool:
        return isinstance(value := _value(node), Tensor) and card_of(value) != HOST

    inputs = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder")) if is_on_card(node)}
    outputs = [(place, node) for place, node in enumerate(graph.output_node().args[0]) if is_on_card(node)]  # type: ignore[arg-type]
    (card,) = cards_used(graph)
    return (
        card,
        tuple(inputs.values()),
        tuple(place for place, node in outputs if node not in inputs),
        tuple((place, inputs[node]) for place, node in outputs if node in inputs),
        _records(graph),
    )


@cache
def _is_slow_on_host(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is not None and not compat.has_fast_matmul(name)


def _operator_position(node: Node) -> int | None:
    """For a call that saves or restores the random state around an operator, which argument that is."""
    name = node.target.name() if isinstance(node.target, HigherOrderOperator) else None
    return _KEEPING_RANDOM_STATE.index(name) if name in _KEEPING_RANDOM_STATE else None


def _stays_on_card(node: Node) -> bool:
    op = node.target
    tensors = tensors_in([_value(node), *map(_value, node.all_input_nodes)])
    touches_card = any(card_of(tensor) != HOST for tensor in tensors)
    if _operator_position(node) is not None:  # such a node has no value of its own
        return touches_card or getattr(node.kwargs.get("device"), "type", None) == "npu"
    if not (touches_card and isinstance(op, OpOverload)):
        return False
    name = op._schema.name
    if name in ("prims::device_put", "aten::_to_copy"):  # on the host it would be dropped, leaving an alias
        return len({tensor.device for tensor in tensors}) > 1
    if TREATMENTS.get(name) in _MATRIX_WORK or name == "aten::convolution_backward":
        return _is_slow_on_host(tensors[0].dtype)
    is_half = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)
    if (
        is_half and op in torch._inductor.lowering.fallbacks and _is_plain(node)
    ):  # the CPU may lack the kernel that Inductor would call
        return True
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
    return is_random or op.namespace not in _COMPILED_NAMESPACES


def _may_lose_its_layout(node: Node) -> bool:
    """Inductor works strides out again, as for the host. It drops a copy that turns out to change nothing."""
    source: Any = node.args if node.target is operator.getitem else (node, 0)
    call, position = source
    value = _value(node)
    if not (isinstance(value, Tensor) and card_of(value) != HOST and value.dim() > 1):
        return False
    if position >= layouts.contiguous_count(call.target) or call.target._schema.is_mutable or _stays_on_card(call):
        return False
    inputs = tensors_in([*map(_value, call.all_input_nodes)])
    return call.target in torch._inductor.lowering.fallbacks or any(map(layouts.is_permuted, inputs))


def _computes_on_host(node: Node) -> bool:
    """Such a call is kept out of the generated code, all of whose buffers are charged to the card."""
    return _is_plain(node) and any(card_of(result) == HOST and result.dim() for result in tensors_in(_value(node)))


def _is_plain(node: Node) -> bool:
    """Whether it calls one of torch's operators that generated code can call in its opaque form."""
    op = node.target
    if not isinstance(op, OpOverload) or op.is_view or op._schema.is_mutable or node.meta.get("unbacked_bindings"):
        return False
    # That one takes a constant, which is no fake tensor.
    return op.namespace in _COMPILED_NAMESPACES and op is not torch.ops.aten.lift_fresh_copy.default


def _move_call(node: Node, copy: Node, level: int) -> None:
    if not (_stays_on_card(node) or _computes_on_host(node)):
        copy.args, copy.kwargs = tree_map(
            lambda value: _CPU if isinstance(value, torch.device) and value.type == "npu" else value,
            (copy.args, dict(copy.kwargs)),
        )
        return
    position = _operator_position(node)
    op: Any = node.target if position is None else node.args[position]
    operands = node.args if position is None else node.args[position + 1 :]
    form = opaque.form_of(op, tree_map(_value, operands))
    if position is None:
        copy.target = form
    else:
        copy.update_arg(position, form)
    if "c10d_functional" in op.namespace:
        torch.fx.node.has_side_effect(form)
    values = tree_map(_value, (operands, dict(sorted(node.kwargs.items()))))
    is_torchs = op.namespace in _COMPILED_NAMESPACES
    copy.kwargs = {
        # The line is left out where it can be, since it would make the code miss the cache after any edit.
        **({} if op is form else {"npu_judged": True} if is_torchs else {"npu_line": lines.of(node.meta)}),
        "npu_level": level,
        **copy.kwargs,
        "npu_cards": [card_of(tensor) for tensor in tensors_in(values)],
        "npu_layouts": opaque.layouts_of(_value(node)) if position is None else [],
    }
