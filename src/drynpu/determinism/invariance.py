"""`drynpu.check_invariance`: does a sample get the same bits alone and in a batch, and if not, where not?"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# These come and go with the batch size, as layouts change, and compute nothing.
_MOVES = {"_to_copy", "_unsafe_view", "cat", "clone", "copy_", "stack"}
_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv"}


@dataclass(frozen=True)
class Invariance:
    """True if every sample had the same bits. Otherwise it describes the first that did not."""

    invariant: bool
    sample: int | None = None
    batch_size: int | None = None
    largest_difference: float = 0.0
    module: str | None = None
    operator: str | None = None

    def __bool__(self) -> bool:
        return self.invariant

    def __str__(self) -> str:
        if self.invariant:
            return "Every sample has the same bits alone and in batches."
        where = f"first at {self.operator} in {self.module}" if self.operator else "at no operator that can be traced"
        return (
            f"Sample {self.sample} differs by up to {self.largest_difference:.3g} "
            f"between alone and a batch of {self.batch_size}, {where}."
        )


class _Step(NamedTuple):
    module: str
    operator: str
    result: torch.Tensor

    @property
    def identity(self) -> tuple[str, str]:
        return self.module, "product" if self.operator.split(".")[1] in _PRODUCTS else self.operator


class _Trace(TorchDispatchMode):
    """Records every floating-point result, with the module that made it."""

    def __init__(self, root: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []
        self._modules = ["the function itself"]
        self._names: dict[torch.nn.Module, str] = {}
        if isinstance(owner := getattr(root, "__self__", root), torch.nn.Module):
            self._learn_names(owner)

    def of(self, run: Callable[[], object]) -> list[_Step]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(lambda *_: self._modules.__delitem__(-1), always_call=True),
            self,
        ):
            run()
        return self.steps

    def _learn_names(self, root: torch.nn.Module) -> None:
        for path, module in root.named_modules():
            self._names.setdefault(module, f"{path} ({type(module).__name__})" if path else type(module).__name__)

    def _enter(self, module: torch.nn.Module, _: object) -> None:
        if module not in self._names:
            self._learn_names(module)
        self._modules.append(self._names[module])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not (func.is_view or name in _MOVES or "empty" in name):
            first = next(_tensors(results), None)
            if first is not None and first.is_floating_point() and first.layout == torch.strided:
                self.steps.append(_Step(self._modules[-1], str(func.overloadpacket), first.to("cpu", copy=True)))
        return results


def check_invariance(fn: Callable[..., Any], batch: Any) -> Invariance:
    sizes = {len(tensor) for tensor in _tensors(_as_tree(batch)) if tensor.dim()}
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        raise ValueError("check_invariance needs a batch of two or more samples, along dimension 0 of every tensor.")

    def run(samples: list[int]) -> Any:
        part = tree_map_only(torch.Tensor, lambda tensor: tensor[samples] if tensor.dim() else tensor, _as_tree(batch))
        with torch.no_grad():
            return fn(**part) if isinstance(part, dict) else fn(*part)

    def outputs(samples: list[int]) -> list[torch.Tensor]:
        return [tensor.cpu() for tensor in _tensors(_as_tree(run(samples)))]

    everyone = list(range(size))
    alone = [outputs([sample]) for sample in everyone]
    for samples in (everyone, everyone[::-1], everyone[:2], everyone[-3:]):
        together = outputs(samples)
        for position, sample in enumerate(samples):
            if (gap := _difference(alone[sample], together, position, len(samples))) is not None:
                steps = [_Trace(fn).of(lambda part=part: run(part)) for part in ([sample], samples)]  # type: ignore[misc]
                culprit = _first_difference(steps[0], steps[1], position, len(samples))
                return Invariance(False, sample, len(samples), gap, *(culprit[:2] if culprit else ()))
    return Invariance(True)


def _as_tree(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else (value,)


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = (tensor.flatten().clone().view(torch.uint8) for tensor in (one, other))
    return torch.equal(one, other)


def _shares(alone: torch.Tensor, together: torch.Tensor, position: int, count: int) -> list[torch.Tensor]:
    """Where in `together` the sample's values may lie: the batch can be folded into any dimension."""
    if together.numel() != alone.numel() * count or not alone.numel():
        return []
    found = [together.reshape(count, -1)[position]]
    for dim, length in enumerate(together.shape):
        if length % count == 0 and (alone.dim() != together.dim() or length != alone.shape[dim]):
            found.append(together.unflatten(dim, (count, -1)).select(dim, position))
            found.append(together.unflatten(dim, (-1, count)).select(dim + 1, position))
    return found


def _difference(alone: list[torch.Tensor], together: list[torch.Tensor], position: int, count: int) -> float | None:
    """The largest difference in the first output whose bits differ."""
    pairs = [(one, _shares(one, batched, position, count)) for one, batched in zip(alone, together, strict=False)]
    if not any(shares for _, shares in pairs):
        raise ValueError("check_invariance needs a function that returns a tensor with one part for each sample.")
    for one, shares in pairs:
        if shares and not any(_same_bits(one, share) for share in shares):
            wide = torch.promote_types(one.dtype, torch.float64)
            return min(float((share.flatten().to(wide) - one.flatten().to(wide)).abs().max()) for share in shares)
    return None


def _first_difference(alone: list[_Step], together: list[_Step], position: int, count: int) -> _Step | None:
    matcher = difflib.SequenceMatcher(None, [s.identity for s in alone], [s.identity for s in together], False)
    for first, second, length in matcher.get_matching_blocks():
        for one, batched in zip(alone[first : first + length], together[second : second + length], strict=True):
            shares = _shares(one.result, batched.result, position, count)
            if one.result.shape == batched.result.shape:  # such as a mean over the batch
                shares = [batched.result]
            if shares and not any(_same_bits(one.result, share) for share in shares):
                return batched
    return None
