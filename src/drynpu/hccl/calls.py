"""What ranks tell each other before any data moves, so that a call that would hang or corrupt is explained instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from drynpu.hccl.request import dtype_name


class Call(NamedTuple):
    """It travels as JSON."""

    text: str
    machine: str
    card: int  # its id in the machine
    deterministic: bool  # one rank that asks for it is enough
    terms: dict[str, object]  # what has to be equal on every rank
    shapes: list[list[int]]  # of the tensors that are matched element by element
    sends: list[str]  # what this rank has for each rank, as `amount` words it
    expects: list[str]


def amount(tensors: Sequence[Tensor]) -> str:
    return " + ".join(f"{tensor.numel()} x {dtype_name(tensor)}" for tensor in tensors if tensor.numel()) or "nothing"


def find_shared_card(calls: Mapping[int, Call]) -> tuple[int, int] | None:
    owners: dict[tuple[str, int], int] = {}
    for rank, call in calls.items():
        if (owner := owners.setdefault((call.machine, call.card), rank)) != rank:
            return owner, rank
    return None


def find_disagreement(calls: Mapping[int, Call], ranks: Sequence[int]) -> str | None:
    """What the calls disagree on. Every rank sees all of them, and so finds the same."""
    first = next(iter(calls.values()))
    for term, value in first.terms.items():
        if any(call.terms.get(term) != value for call in calls.values()):
            return f"the {term}"
    if not all(map(_line_up, zip(*(call.shapes for call in calls.values()), strict=True))):
        return "the shape"
    for source, sender in calls.items():
        for target, receiver in calls.items():
            if sender.sends and (sent := sender.sends[target]) != (expected := receiver.expects[source]):
                return (
                    f"the size or dtype: rank {ranks[source]} sends {sent}, and rank {ranks[target]} expects {expected}"
                )
    return None


def _line_up(shapes: Sequence[list[int]]) -> bool:
    """HCCL sees only the count, which is equal here. [6] suits [2, 3] and [1, 2, 3], but [3, 2] would be scrambled."""
    squeezed = {tuple(length for length in shape if length != 1) for shape in shapes if 0 not in shape}
    return sum(len(shape) > 1 for shape in squeezed) <= 1
