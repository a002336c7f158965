"""`drynpu.check_invariance`: does a sample get the same bits alone and in a batch, and if not, where not?"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from drynpu import enforce
from drynpu.determinism import levels
from drynpu.determinism.invariance import culprit, outputs, state


@dataclass(frozen=True)
class Invariance:
    """True if every sample had the same bits. Otherwise it describes the first that did not."""

    invariant: bool
    sample: int | None = None
    batch_size: int | None = None
    largest_difference: float = 0.0
    module: str | None = None
    operator: str | None = None
    output: str | None = None

    def __bool__(self) -> bool:
        return self.invariant

    def __str__(self) -> str:
        if self.invariant:
            return "Every sample has the same bits alone and in batches."
        where = f"first at {self.operator} in {self.module}" if self.operator else "at no operator that can be traced"
        which = "" if self.output in (None, outputs.WHOLE) else f" in {self.output}"
        return (
            f"Sample {self.sample} differs{which} by up to {self.largest_difference:.3g} "
            f"between alone and a batch of {self.batch_size}, {where}."
        )


def check_invariance(fn: Callable[..., Any], batch: Any) -> Invariance:
    """Raises ValueError if an output cannot be compared, and no other differs."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else (batch,)
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    sizes = {len(tensor) for tensor in tensors if tensor.dim()}
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        raise ValueError("check_invariance needs a batch of two or more samples, along dimension 0 of every tensor.")

    if levels.current_level() == 2:
        enforce.refuse("level-2-reach")

    def call(part: Any) -> Any:
        with torch.no_grad():
            return fn(**part) if isinstance(part, dict) else fn(*part)

    def part_of(samples: list[int]) -> Any:
        return tree_map_only(Tensor, partial(_select, samples), batch)

    everyone = list(range(size))
    with state.kept(fn, partial(call, part_of(everyone)), {tensor.device for tensor in tensors}) as reset:

        def run(samples: list[int]) -> Any:
            reset()
            return outputs.snapshot(call(part_of(samples)))

        def trace(samples: list[int]) -> tuple[list[culprit.Step], Any]:
            reset()
            return culprit.trace(fn, call, part_of(samples))

        alone, obstacles = [run([sample]) for sample in everyone], []
        for samples in (everyone, everyone[::-1], everyone[:2], everyone[-3:]):
            together = run(samples)
            for position, sample in enumerate(samples):
                place = outputs.Place(position, len(samples))
                found = outputs.compare(alone[sample], together, place)
                if not (found.has_samples or found.obstacles):
                    raise ValueError("check_invariance needs a function whose output has one part for each sample.")
                if difference := next(iter(found.differences), None):
                    blamed = culprit.find(partial(trace, [sample]), partial(trace, samples), place, difference.output)
                    return Invariance(False, sample, len(samples), difference.gap, *blamed, difference.output)
                obstacles += found.obstacles
    if obstacles:
        raise ValueError(f"check_invariance cannot compare {obstacles[0]}. Leave it out of what the function returns.")
    return Invariance(True)


def _select(samples: list[int], tensor: Tensor) -> Tensor:
    """A copy, made on the host so that the check needs no kernel that a device may lack."""
    if not tensor.dim():
        return tensor.detach().clone()
    return torch.cat([tensor.detach().narrow(0, sample, 1).cpu() for sample in samples]).to(tensor.device)
