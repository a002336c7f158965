"""The record of every operator. It feeds the dispatcher, the overlay, the manual's table and the tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from drynpu.device.ops.call import Call

Formula = Callable[[Call], Any]
Plan = Callable[[Call], Sequence[Any]]


class Backward(NamedTuple):
    """`gradients(call, *grads)` gives a gradient by argument name. Its call holds only the tensors in `saves`."""

    gradients: Callable[..., dict[str, Tensor | None]]
    saves: Sequence[str | int] = ()  # arguments by name, results by position
    differentiable: Sequence[int] = (0,)


class Operator(NamedTuple):
    schema: str
    formula: Formula
    # Validates, and describes the results. Without one the operator is a composite, and tracing sees its formula.
    plan: Plan | None
    limits: str
    backward: Backward | None
    host_arguments: Sequence[str]
    random: bool
    # May answer in the formula's place, before autograd records the call.
    detour: Formula | None

    @property
    def overload(self) -> str:
        return self.schema.partition("(")[0]

    @property
    def name(self) -> str:
        return self.overload.partition(".")[0]


OPERATORS: dict[str, Operator] = {}


def operator(
    schema: str,
    plan: Plan | None,
    *,
    limits: str = "",
    backward: Backward | None = None,
    host_arguments: Sequence[str] = (),
    random: bool = False,
    detour: Formula | None = None,
) -> Callable[[Formula], Formula]:
    """Record a formula. It may answer in float32 and in any strides: its results are rounded once, to the plan."""

    def record(formula: Formula) -> Formula:
        entry = Operator(" ".join(schema.split()), formula, plan, limits, backward, host_arguments, random, detour)
        if OPERATORS.setdefault(entry.overload, entry) is not entry:
            raise ValueError(f"{entry.overload} is recorded twice")
        return formula

    return record
