"""The record of every operator in `ascend/operators.txt`. It feeds the dispatcher, the manual and the tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from drynpu.ops.call import Call

Formula = Callable[[Call], Any]
Plan = Callable[[Call], Sequence[Any]]


class Backward(NamedTuple):
    """`gradients(call, *grads)` gives a gradient by argument name. Its call holds only the tensors in `saves`."""

    gradients: Callable[..., dict[str, Tensor | None]]
    saves: Sequence[str | int] = ()  # arguments by name, results by position
    differentiable: Sequence[int] = (0,)


class Operator(NamedTuple):
    overload: str
    formula: Formula
    # Validates, and describes the results. A composite has none: its formula validates.
    plan: Plan | None
    limits: str
    backward: Backward | None
    host_arguments: Sequence[str]
    # May answer in the formula's place, before autograd records the call.
    detour: Formula | None
    may_be_none: Sequence[str] = ()  # though the schema does not say so
    only_delegates: bool = False  # a composite that is no kernel itself: the operator that it calls meets the rules

    @property
    def name(self) -> str:
        return self.overload.partition(".")[0]

    @property
    def is_gradient(self) -> bool:
        return bool({"backward", "grad"}.intersection(self.name.split("_")))


OPERATORS: dict[str, Operator] = {}


def operator(
    overload: str,
    plan: Plan | None,
    *,
    limits: str = "",
    backward: Backward | None = None,
    host_arguments: Sequence[str] = (),
    detour: Formula | None = None,
    may_be_none: Sequence[str] = (),
    only_delegates: bool = False,
) -> Callable[[Formula], Formula]:
    """Record a formula. It may answer in float32 and in any strides: its results are rounded once, to the plan."""

    def record(formula: Formula) -> Formula:
        entry = Operator(overload, formula, plan, limits, backward, host_arguments, detour, may_be_none, only_delegates)
        if OPERATORS.setdefault(entry.overload, entry) is not entry:
            raise ValueError(f"{entry.overload} is recorded twice")
        return formula

    return record
