"""Operators that a compiler has to leave whole, for the device to run.

Each gets a twin with the same schema and three more arguments: the level to run at, and for a graph that
has been moved to the host, the card of each tensor argument and the layout that each result has to have.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, _OpNamespace
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from drynpu.determinism import levels
from drynpu.device.aliases import on_card, on_host

NAMESPACE = "drynpu_on_card"
HOST = -1
_SEPARATOR = "_0_"
_EXTRA = "int npu_level, int[]? npu_cards=None, int[]? npu_layouts=None"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_defined: set[str] = set()


class Twins(_OpNamespace):
    """Defines a twin when it is first named, as it is by generated code that comes from the disk cache."""

    __module__ = _OpNamespace.__module__  # torch derives each operator's import path from it

    def __getattr__(self, name: str) -> Any:
        if _SEPARATOR in name and name not in _defined:
            namespace, packet, overload = name.split(_SEPARATOR)
            _define(name, getattr(getattr(getattr(torch.ops, namespace), packet), overload))
        return super().__getattr__(name)


def twin_of(op: OpOverload) -> OpOverload:
    name = _SEPARATOR.join((op.namespace, op.overloadpacket.__name__, op._overloadname))
    twin: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    return twin


def card_of(tensor: Tensor) -> int:
    return tensor.device.index or 0 if tensor.device.type == "npu" else HOST


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _define(name: str, op: OpOverload) -> None:
    arguments, _, results = str(op._schema).partition("(")[2].rpartition(") -> ")
    star = [] if re.search(r"(^|, )\*, ", arguments) else ["*"]
    schema = f"{name}({', '.join(filter(None, [arguments, *star, _EXTRA]))}) -> {results}"
    tags = [tag for tag in op.tags if tag == torch.Tag.nondeterministic_seeded]
    _defined.add(name)  # first, because defining it looks it up
    _library.define(schema, tags=[*tags, torch.Tag.needs_fixed_stride_order])
    _library.impl(name, _kernel(op, _real_on_card, _real_on_host), "CompositeExplicitAutograd")
    fake = _kernel(op, lambda tensor, card: _fake_on(tensor, f"npu:{card}"), lambda tensor, _: _fake_on(tensor, "cpu"))
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


def _kernel(
    op: OpOverload, to_card: Callable[[Tensor, int], Tensor], to_host: Callable[[Tensor, list[int]], Tensor]
) -> Callable[..., Any]:
    is_collective = "c10d_functional" in op.namespace

    def run(
        *args: Any, npu_level: int, npu_cards: list[int] | None = None, npu_layouts: Any = None, **kwargs: Any
    ) -> Any:
        if npu_cards is not None:
            cards = iter(npu_cards)

            def lend(tensor: Tensor) -> Tensor:
                return tensor if (card := next(cards)) == HOST else to_card(tensor, card)

            # By name, because the order of keywords is not kept.
            args, kwargs = tree_map_only(Tensor, lend, (args, dict(sorted(kwargs.items()))))
        is_real = to_card is _real_on_card
        with levels.at_level(npu_level) if is_real else contextlib.nullcontext():
            results = op(*args, **kwargs)
        if npu_cards is None:
            return results
        layouts = iter(npu_layouts)
        inputs = {tensor.untyped_storage()._cdata for tensor in tensors_in((args, kwargs))}

        def take(tensor: Tensor) -> Tensor:
            if is_collective and is_real:  # generated code reuses a buffer as soon as its reader has returned
                torch.ops._c10d_functional.wait_tensor(tensor)
            if is_real and tensor.untyped_storage()._cdata in inputs:
                tensor = tensor.clone()
            return to_host(tensor, [next(layouts) for _ in range(next(layouts, 0))])

        return tree_map_only(Tensor, take, results)

    return run


def layouts_of(results: Any) -> list[int]:
    """For each result its rank, then its dimensions from the outermost in memory."""
    layouts = []
    for tensor in tensors_in(results):
        strides = [stride.node.hint or 0 if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
        layouts += [tensor.dim(), *sorted(range(tensor.dim()), key=lambda dim: -strides[dim])]
    return layouts


def _real_on_card(tensor: Tensor, card: int) -> Tensor:
    return on_card([tensor], card)[0]


def _real_on_host(tensor: Tensor, order: list[int]) -> Tensor:
    """Generated code has the fake kernel's strides built in, and a real kernel's may differ."""
    if len(order) == tensor.dim() and (tensor.storage_offset() or not tensor.permute(order).is_contiguous()):
        tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return tensor if tensor.is_cpu else on_host([tensor])[0]


def _fake_on(tensor: Tensor, device: str) -> Tensor:
    assert isinstance(tensor, FakeTensor)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
