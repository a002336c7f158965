"""Operators that a compiler has to leave whole, for the device to run.

Each gets an opaque form with the same schema and a few more arguments, which `_EXTRA` explains.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, _OpNamespace
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from drynpu.compile import lines, verdicts
from drynpu.core.aliases import on_card, on_host
from drynpu.core.untraced import untraced
from drynpu.determinism import levels

NAMESPACE = "drynpu_on_card"
HOST = -1
_SEPARATOR = "_0_"
_EXTRA = (
    "int? npu_level=None",  # to run at, in place of the level in force
    "bool npu_judged=False",  # the rules have seen the call that it was traced from
    'str npu_line=""',  # the user's, for findings
    # In a graph that has been moved to the host, the card of each tensor argument and the layout of each result.
    "int[]? npu_cards=None",
    "int[]? npu_layouts=None",
)

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_defined: set[str] = set()


class Forms(_OpNamespace):
    """Defines an opaque form when it is first named, as it is by generated code that comes from the disk cache."""

    __module__ = _OpNamespace.__module__  # torch derives each operator's import path from it

    def __getattr__(self, name: str) -> Any:
        if _SEPARATOR in name and name not in _defined:
            namespace, packet, overload, *numbers = name.split(_SEPARATOR)
            _define(name, getattr(getattr(getattr(torch.ops, namespace), packet), overload), numbers)
        return super().__getattr__(name)


def form_of(op: OpOverload, args: Sequence[Any]) -> OpOverload:
    """A number can stand for a tensor only in torch's own operators, so such a call has an opaque form of its own."""
    if op.namespace == NAMESPACE:
        return op
    numbers = [
        argument.name
        for argument, value in zip(op._schema.arguments, args, strict=False)
        if isinstance(argument.type, torch.TensorType) and not isinstance(value, Tensor | None)
    ]
    name = _SEPARATOR.join((op.namespace, op.overloadpacket.__name__, op._overloadname, *numbers))
    form: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return form


def card_of(tensor: Tensor) -> int:
    return tensor.device.index or 0 if tensor.device.type == "npu" else HOST


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _define(name: str, op: OpOverload, numbers: list[str]) -> None:
    arguments, _, results = str(op._schema).partition("(")[2].rpartition(") -> ")
    for number in numbers:
        arguments = re.sub(rf"Tensor {number}\b", f"Scalar {number}", arguments)
    star = [] if re.search(r"(^|, )\*, ", arguments) else ["*"]
    schema = f"{name}({', '.join(filter(None, [arguments, *star, *_EXTRA]))}) -> {results}"
    tags = [tag for tag in op.tags if tag in (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape)]
    _defined.add(name)  # first, because defining it looks it up
    _library.define(schema, tags=[*tags, torch.Tag.needs_fixed_stride_order])
    _library.impl(name, untraced(_kernel(op, is_real=True)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", _kernel(op, is_real=False), lib=_library)


def _kernel(op: OpOverload, is_real: bool) -> Any:
    is_collective = "c10d_functional" in op.namespace

    def run(
        *args: Any,
        npu_level: int | None = None,
        npu_judged: bool = False,
        npu_line: str = "",
        npu_cards: list[int] | None = None,
        npu_layouts: Any = None,
        **kwargs: Any,
    ) -> Any:
        if npu_cards is not None:
            cards = iter(npu_cards)

            def lend(tensor: Tensor) -> Tensor:
                if (card := next(cards)) == HOST:
                    return tensor
                return on_card([tensor], card)[0] if is_real else _fake_on(tensor, f"npu:{card}")

            # By name, because the order of keywords is not kept.
            args, kwargs = tree_map_only(Tensor, lend, (args, dict(sorted(kwargs.items()))))
        with (
            levels.at_level(npu_level) if is_real and npu_level is not None else contextlib.nullcontext(),
            verdicts.muted() if npu_judged or not is_real else contextlib.nullcontext(),
        ):
            results = lines.call_at(npu_line, op, *args, **kwargs)
        if npu_cards is None:
            return results
        layouts = iter(npu_layouts)
        inputs = {tensor.untyped_storage()._cdata for tensor in tensors_in((args, kwargs))}

        def take(tensor: Tensor) -> Tensor:
            if not is_real:
                return _fake_on(tensor, "cpu")
            if is_collective:  # generated code reuses a buffer as soon as its reader has returned
                torch.ops._c10d_functional.wait_tensor(tensor)
            if tensor.untyped_storage()._cdata in inputs:
                tensor = tensor.clone()
            return _real_on_host(tensor, [next(layouts) for _ in range(next(layouts, 0))])

        with verdicts.muted():
            return tree_map_only(Tensor, take, results)

    return run


def layouts_of(results: Any) -> list[int]:
    """For each result its rank, then its dimensions from the outermost in memory."""
    layouts = []
    for tensor in tensors_in(results):
        strides = [stride.node.hint or 0 if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
        layouts += [tensor.dim(), *sorted(range(tensor.dim()), key=lambda dim: -strides[dim])]
    return layouts


def _real_on_host(tensor: Tensor, order: list[int]) -> Tensor:
    """Generated code has the fake kernel's strides built in, and a real kernel's may differ."""
    if len(order) == tensor.dim() and (tensor.storage_offset() or not tensor.permute(order).is_contiguous()):
        tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return tensor if tensor.is_cpu else on_host([tensor])[0]


def _fake_on(tensor: Tensor, device: str) -> Tensor:
    assert isinstance(tensor, FakeTensor)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
