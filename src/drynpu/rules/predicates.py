"""The checks that are no row of a table. Each is a small function of a call's arguments, by their names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from drynpu.ascend.profile import ANY, Row

# Nothing if the call is fine. Otherwise the `detail` for the rule's messages, or several of their fields.
Test = Callable[..., str | Mapping[str, object] | None]


class Predicate(NamedTuple):
    test: Test
    row: Row  # which calls it is asked about
    example: Callable[[Tensor], object]


PREDICATES: dict[str, list[Predicate]] = defaultdict(list)  # by operator


def predicate(
    rule: str,
    operators: str,
    *,
    evidence: str,
    example: Callable[[Tensor], object],
    argument: str = ANY,
    traits: str = "",
    max_rank: int | None = None,
) -> Callable[[Test], Test]:
    """Records a check of these overloads. `example` meets it, given float32 ones of shape [2, 4, 4, 4] on the card.

    To keep it off the fast path, have it asked only if `argument` has more than `max_rank` dimensions or one of the
    `traits`: a dtype's name, `given`, `sparse`, `channels_last` or `internal_format`. Its answer is remembered, so it
    may read neither a tensor's values nor a switch; for those, see `enforce.SWITCHES`.
    """

    def record(test: Test) -> Test:
        for operator in operators.split():
            row = Row(operator, rule, evidence, argument, tuple(traits.split()), max_rank)
            PREDICATES[operator].append(Predicate(test, row, example))
        return test

    return record
