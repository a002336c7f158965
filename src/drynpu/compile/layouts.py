"""Gives traced tensors the strides that the device gives real ones, so that a traced view holds when it runs.

torch's fake kernels and decompositions lay results out as the CPU does. `core/native/dispatch/layout.h` is the
real side.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from drynpu import enforce
from drynpu.compile.kernel_calls import composite_orders, hint_of, order_of
from drynpu.rules.install import layouts

_MARK = "_drynpu_rearranged"  # on a fake storage, as `layout.h` explains
_FORMATS = (torch.channels_last, torch.channels_last_3d)


class _State(threading.local):
    in_fake_kernel = False


_state = _State()


@contextlib.contextmanager
def _in_fake_kernel() -> Iterator[None]:
    _state.in_fake_kernel = True
    try:
        yield
    finally:
        _state.in_fake_kernel = False


def is_permuted(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and (order := order_of(tensor)) != sorted(order)


def contiguous_count(op: Any) -> int:
    """How many of its first results the card makes contiguous, at most."""
    choice = layouts().get(op.name().removeprefix("aten::")) if isinstance(op, OpOverload) else None
    return {"contiguous": len(op._schema.returns), "first": 1}.get(choice, 0) if choice else 0


def fake_call(mode: Any, dispatch: Callable[[], Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The results of one call on fake tensors."""
    if _state.in_fake_kernel or getattr(op, "namespace", "") != "aten" or not (inputs := _on_card((args, kwargs))):
        return dispatch()
    if cannot_view(op, args) and hasattr(args[0].untyped_storage(), _MARK):
        with mode:
            return view_of_a_copy(*args)
    if not torch._C._dispatch_has_kernel(op.name()):  # a question about symbolic shapes, such as `size`
        return dispatch()
    if op.is_view or not layouts() or (op._can_decompose() and not contiguous_count(op)):
        return dispatch()
    with _in_fake_kernel():
        results = dispatch()
    if op._schema.is_mutable:
        return _with_resized_contiguous(op, kwargs, results, mode)
    made = _on_card(results)
    orders = iter(_orders_on_card(op, args, kwargs, inputs, made))
    follows = torch.Tag.pointwise in op.tags or any(word in op.name() for word in ("attention", "_to_copy"))
    inherits = follows and any(hasattr(x.untyped_storage(), _MARK) for x in inputs)

    def laid_out(result: Tensor) -> Tensor:
        if not any(result is each for each in made):
            return result
        order = next(orders, None)
        if is_moved := order is not None and order != order_of(result):
            with mode, _in_fake_kernel():
                result = _in_order(result, order)
                result = result.new_empty_strided(result.shape, result.stride())
        if is_moved or inherits:
            setattr(result.untyped_storage(), _MARK, True)
        return result

    return tree_map_only(Tensor, laid_out, results)


def strided_alike(one: Any, other: Any) -> tuple[Any, Any]:
    """Two values, with the same strides if it is the card's layouts that made them differ."""
    pair = _on_card(tree_map_only(Tensor, mb_unwrap_functional_tensor, (one, other)))
    if len(pair) == 2 and pair[0].dim() == pair[1].dim() and is_permuted(pair[0]) != is_permuted(pair[1]):
        permuted, plain = sorted(pair, key=is_permuted, reverse=True)
        if hasattr(plain.untyped_storage(), _MARK):
            with _disable_current_modes(), plain.fake_mode, _in_fake_kernel():  # type: ignore[attr-defined]
                moved = plain.new_empty_strided(plain.shape, permuted.stride())
            return (moved, other) if plain is pair[0] else (one, moved)
    return one, other


def _on_card(tree: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, FakeTensor))
    return [tensor for tensor in tensors if tensor.fake_device.type == "npu" and tensor.layout == torch.strided]


def _with_resized_contiguous(op: OpOverload, kwargs: dict[str, Any], results: Any, mode: Any) -> Any:
    """torch's composites pass an empty `out`, and a user's that has its size already is left to eager code."""
    for out in _on_card([kwargs.get(each.name) for each in op._schema.arguments if each.is_out]):
        if contiguous_count(op) and mode.shape_env is None and is_permuted(out):
            with mode, _in_fake_kernel():
                out.as_strided_(out.shape, out.new_empty(out.shape).stride())
    return results


def _orders_on_card(
    op: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], made: list[Tensor]
) -> Sequence[list[int] | None]:
    count = contiguous_count(op)
    if kwargs.get("memory_format") in _FORMATS and layouts().get(op.name().removeprefix("aten::")):
        count = 1
    if count:
        return [sorted(order_of(result)) for result in made[:count]]
    return composite_orders(op, args, kwargs) if any(map(is_permuted, (*inputs, *made))) else []


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """A copy whose dimensions lie in this order, with those of size 1 in their own places."""
    moved = iter(order)
    full = [next(moved) if dim in order else dim for dim in range(tensor.dim())]
    if full == sorted(full):
        return tensor.clone(memory_format=torch.contiguous_format)
    copy = tensor.permute(full).clone(memory_format=torch.contiguous_format)
    return copy.permute([full.index(dim) for dim in range(tensor.dim())])


def decomposed(mode: Any, results: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """A decomposition's results, laid out as the operator's own."""
    made = _on_card(results)
    if op._can_decompose() or torch.Tag.dynamic_output_shape in op.tags or not (made and layouts()):
        return results
    if not any(map(is_permuted, (*_on_card((args, kwargs)), *made))):
        return results
    own = _on_card(op(*args, **kwargs))
    if [x.dim() for x in own] != [x.dim() for x in made]:
        return results
    orders = {id(result): order_of(each) for result, each in zip(made, own, strict=True)}
    with mode:
        return tree_map_only(
            Tensor,
            lambda x: _in_order(x, orders[id(x)]) if id(x) in orders and orders[id(x)] != order_of(x) else x,
            results,
        )


def cannot_view(op: Any, args: Any) -> bool:
    """Whether it is a view that fails for the order of a card tensor's dimensions."""
    if op is not torch.ops.aten.view.default or args[0].device.type != "npu" or not is_permuted(args[0]):
        return False
    sizes, strides, wanted = ([*map(hint_of, numbers)] for numbers in (args[0].shape, args[0].stride(), args[1]))
    with _disable_current_modes(), torch._C._DisablePythonDispatcher():
        try:
            torch.empty_strided(sizes, strides, device="meta").view(wanted)
        except RuntimeError as error:
            return "not compatible" in str(error)
    return False


def view_of_a_copy(tensor: Tensor, size: Sequence[int]) -> Tensor:
    enforce.refuse("contiguous-result", operator="view")
    return tensor.clone(memory_format=torch.contiguous_format).view(size)


def would_rearrange(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The written arguments that would turn contiguous, if the call were made functional as it is."""
    if not (isinstance(op, OpOverload) and op.namespace == "aten" and op._schema.is_mutable and layouts()):
        return []
    if op is torch.ops.aten.copy_.default or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & {*op.tags}:
        return []
    values = {**dict(zip((each.name for each in op._schema.arguments), args, strict=False)), **kwargs}
    written = [values.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, Tensor) and x.device.type == "npu" and is_permuted(x)]
