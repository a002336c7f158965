"""Finds the operator that makes a sample differ, by following the difference back from the output.

A result for the sample alone is looked for anywhere in the batch's results, since code such as expert routing moves
rows about without changing them. The culprit is the step whose result is not there although its inputs are.
"""

from __future__ import annotations

import ctypes
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drynpu.determinism.invariance import outputs, state
from drynpu.determinism.invariance.outputs import Place

# torch chooses among these by the shapes, and may add the bias apart.
_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv"}
# Their indices differ in any batch, and their order of adding with them.
_ACCUMULATING = {"_index_put_impl", "index_add", "index_put", "index_reduce", "scatter_add", "scatter_reduce"}
_NEAREST = 256  # steps of the batch that are searched for one of the sample's


@dataclass(eq=False)
class Step:
    module: str
    op: Any  # None for an argument of the function
    result: Tensor
    inputs: list[Step] = field(default_factory=list)

    @property
    def kind(self) -> str:
        name = self.op.overloadpacket.__name__.removesuffix("_") if self.op else ""
        return "product" if name in _PRODUCTS else name

    @property
    def is_inexact(self) -> bool:
        return self.result.is_floating_point() or self.result.is_complex()


class _Match(IntEnum):
    DIFFERENT = 0
    MOVED = 1
    IN_PLACE = 2


def _dense_tensors(tree: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized):
            yield leaf


class _Trace(TorchDispatchMode):
    """Records each result, with the module that made it and the steps that it was made from."""

    supports_higher_order_operators = True

    def __init__(self, root: object, arguments: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._modules = ["the function itself"]
        self._names: dict[torch.nn.Module, str] = {}
        self._writers: dict[int, list[Step]] = defaultdict(list)  # by storage
        self._read_back: dict[float, list[Step]] = {}  # by the number that Python was given
        if isinstance(owner := getattr(root, "__self__", root), torch.nn.Module):
            self._learn_names(owner)
        for tensor in _dense_tensors(arguments):
            self._record(None, tensor, [], is_new=True)

    def _learn_names(self, root: torch.nn.Module) -> None:
        for path, module in getattr(root, "_orig_mod", root).named_modules():
            self._names.setdefault(module, f"{path} ({type(module).__name__})" if path else type(module).__name__)

    def enter(self, module: torch.nn.Module, _: object) -> None:
        if module not in self._names:
            self._learn_names(module)
        self._modules.append(self._names.get(module, self._modules[-1]))

    def leave(self, *_: object) -> None:
        self._modules.pop()

    def _record(self, op: Any, result: Tensor, inputs: list[Step], is_new: bool) -> None:
        writers = self._writers[result.untyped_storage()._cdata]
        if is_new:
            writers.clear()
        if result.numel() and "empty" not in str(op):
            writers.append(Step(self._modules[-1], op, outputs.snapshot(result), inputs))
            self.steps.append(writers[-1])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = [tensor.untyped_storage()._cdata for tensor in _dense_tensors((args, kwargs))]
        inputs = [step for storage in storages for step in self._writers.get(storage, ())]
        inputs += [step for value in args if isinstance(value, float) for step in self._read_back.get(value, ())]
        results = func(*args, **(kwargs or {}))
        if isinstance(results, float):
            self._read_back[results] = inputs
        is_mutable = getattr(getattr(func, "_schema", None), "is_mutable", False)
        for result in _dense_tensors(results):
            is_new = result.untyped_storage()._cdata not in storages
            if is_new or is_mutable:  # not a view
                self._record(func if hasattr(func, "overloadpacket") else _Whole(func), result, inputs, is_new)
        return results


class _Whole:
    """A higher-order operator, named as the others are."""

    tags = ()

    def __init__(self, op: Any) -> None:
        self.overloadpacket = op


def trace(fn: object, call: Callable[[Any], Any], arguments: Any) -> tuple[list[Step], Any]:
    """The steps of an eager run, and its output."""
    recorder = _Trace(fn, arguments)
    with (
        state.observed(),
        register_module_forward_pre_hook(recorder.enter),
        register_module_forward_hook(recorder.leave, always_call=True),
        recorder,
    ):
        output = call(arguments)
    return recorder.steps, outputs.snapshot(output)


def find(
    trace_alone: Callable[[], tuple[list[Step], Any]],
    trace_together: Callable[[], tuple[list[Step], Any]],
    place: Place,
    output: str,
) -> tuple[str | None, str | None]:
    """The module and the operator, if an eager run shows the difference in `output` too."""
    try:
        (alone, alone_output), (together, together_output) = trace_alone(), trace_together()
    except Exception:  # not all code can run under a dispatch mode, and the verdict stands without a name
        return None, None
    differences = outputs.compare(alone_output, together_output, place).differences
    difference = next((each for each in differences if each.output == output), None)
    step = difference and _Search(alone, together, place).culprit(difference.alone)
    return (step.module, str(step.op.overloadpacket)) if step and step.op else (None, None)


class _Search:
    def __init__(self, alone: list[Step], together: list[Step], place: Place) -> None:
        self._alone, self._together, self._place = alone, together, place
        self._progress = {step: index / len(steps) for steps in (alone, together) for index, step in enumerate(steps)}
        self._find = cache(self._find_in_batch)

    def culprit(self, output: Any) -> Step | None:
        """`output` may have left torch, so its step is known by its values, or else is the last that differs."""
        latest = self._alone[::-1]
        step = next((each for each in latest if isinstance(output, Tensor) and _contains(each.result, output)), None)
        step = step or next((each for each in latest if self._match(each) == _Match.DIFFERENT), None)
        if step is None:
            return None
        match, counterpart = self._find(step)
        if match == _Match.IN_PLACE:  # the batch goes on to a step that the sample alone does not take
            return next((later for later in self._together if counterpart in later.inputs), None)
        while cause := self._cause(step):
            step = cause
        return step

    def _cause(self, step: Step) -> Step | None:
        """The input that makes `step` differ, unless it does so by itself."""
        matches = {each: self._match(each) for each in step.inputs}
        different = [each for each, match in matches.items() if match == _Match.DIFFERENT]
        if inexact := [each for each in different if each.is_inexact]:
            return min(inexact, key=self._progress.__getitem__)
        moved = [each for each, match in matches.items() if match == _Match.MOVED]
        # Rows that were moved, and are not put back or meet rows that were not.
        meets_its_own = torch.Tag.pointwise in step.op.tags and any(
            match == _Match.IN_PLACE and each.result.shape == step.result.shape for each, match in matches.items()
        )
        if moved and (self._match(step) == _Match.MOVED or meets_its_own):
            return moved[0]
        return different[0] if different and step.kind not in _ACCUMULATING else None

    def _match(self, step: Step) -> _Match:
        return self._find(step)[0]

    def _find_in_batch(self, step: Step) -> tuple[_Match, Step | None]:
        peers = [
            each for each in self._together if (each.module, each.result.dtype) == (step.module, step.result.dtype)
        ]
        kinds = ("product", "add") if step.kind == "product" else (step.kind,)
        peers = [each for each in peers if each.kind in kinds] or peers
        peers = sorted(peers, key=lambda each: abs(self._progress[each] - self._progress[step]))[:_NEAREST]
        for peer in peers:
            places = outputs.shares(step.result, peer.result, self._place)
            if any(outputs.same_bits(step.result, each) for each in places or [peer.result]):
                return _Match.IN_PLACE, peer
        if step.op is None:
            return _Match.IN_PLACE, None
        # Small integers and truth values are found anywhere by chance.
        moved = next((peer for peer in peers if step.is_inexact and _contains(peer.result, step.result)), None)
        return (_Match.MOVED if moved else _Match.DIFFERENT), moved


def _contains(whole: Tensor, part: Tensor) -> bool:
    """Whether each line of `part` is somewhere in `whole`; or each value, if they have no dimension in common."""
    if whole.dtype != part.dtype or not 0 < part.numel() <= whole.numel():
        return False
    dims = [dim for dim in range(-1, -min(whole.dim(), part.dim()) - 1, -1) if whole.size(dim) == part.size(dim) > 1]
    if not dims:
        return _lines(part.reshape(-1, 1)) <= _lines(whole.reshape(-1, 1))
    return any(_lines(part.movedim(dim, -1)) <= _lines(whole.movedim(dim, -1)) for dim in dims)


def _lines(tensor: Tensor) -> Counter[bytes]:
    bits = outputs.bits(tensor)
    data, length = ctypes.string_at(bits.data_ptr(), bits.numel()), tensor.size(-1) * tensor.itemsize
    return Counter(data[start : start + length] for start in range(0, len(data), length))
