"""What one card does: the tables in `data/tables`, under the layers of a chip family, a release and a recording."""

from __future__ import annotations

import csv
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from drynpu.ascend.chips import DATA

ANY = "*"  # as an operator; or as an argument, any of the call's tensors on the card
ACCEPT = "accept"  # the effect that lifts what lower layers say of these dtypes, or with none, of the operator
LIFT = "lift"  # as in `lift:layout`: it removes the operator's lower rows of that kind
TAKES = "takes"  # the card ran such a call, so nothing refuses its dtype, be it a predicate or a step's row
OPERANDS = ("self", "other", "min", "max", "exponent")  # the names under which a number takes part in type promotion
_MIB = 2**20


@dataclass(frozen=True)
class Facts:
    """The plain figures. A layer may replace any."""

    torch_npu_version: str = "2.13.0"
    cann_version: str = "9.2.0"
    # Ascend/pytorch, NPUCachingAllocator.cpp
    request_padding: int = 32
    block_unit: int = 512
    largest_small_block: int = _MIB
    small_segment: int = 2 * _MIB
    medium_segment: int = 20 * _MIB
    own_segment_from: int = 10 * _MIB
    own_segment_unit: int = 2 * _MIB
    # Ascend/pytorch, NPUStream.cpp
    streams_in_pool: int = 32
    # Ascend/op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp
    widest_fused_head: int = 512
    most_fused_heads: int = 2048


class Row(NamedTuple):
    """`effect` holds for a call whose `argument` has one of `dtypes` or more than `max_rank` dimensions.

    With neither, it always holds. It is a rule's name, `accept`, `whole`, or a kind and a choice: `autocast:widest`.
    """

    operator: str  # an overload, such as "max.dim"; with its namespace, unless that is aten
    effect: str
    evidence: str
    argument: str = ANY
    dtypes: tuple[str, ...] = ()  # by torch's names
    max_rank: int | None = None
    forward_only: bool = False  # the evidence says nothing of gradients
    kernel: str = ""  # the card's name for it, where the operator's does not give it
    accepted: str = ""  # the dtypes that the card's error lists, where a report shows them
    unpromoted: bool = False  # not if `dtype=`, or under ANY another operand, makes the kernel work in another dtype
    alike: tuple[str, ...] = ()  # only if these arguments, where given, have the same dtype or do not promote it


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "dtypes": lambda cell: tuple(cell.split()),
    "max_rank": int,
    "forward_only": bool,
    "unpromoted": bool,
}


def rows_of(records: Iterable[Mapping[str, Any]]) -> list[Row]:
    """A record has a Row's fields, with spaces between its `operators` and between its `dtypes`."""
    rows = []
    for record in records:
        cells = {name: cell for name, cell in record.items() if cell not in ("", None)}
        operators = cells.pop("operators").split()
        for name, parse in _PARSERS.items():
            if name in cells:
                cells[name] = parse(cells[name])
        rows += [Row(operator, **cells) for operator in operators]
    return rows


@dataclass(frozen=True)
class Layer:
    rows: Sequence[Row] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Layer:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            content = json.loads(text)
            return cls(rows_of(content["rows"]), content["facts"])
        lines = (line for line in text.splitlines() if not line.startswith("#"))
        return cls(rows_of(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)))


@dataclass(frozen=True)
class Profile:
    facts: Facts = Facts()
    rows: Mapping[str, Sequence[Row]] = field(default_factory=dict)  # by operator

    @classmethod
    def load(cls, family: Path, *layers: Layer) -> Profile:
        profile = cls()
        for layer in (*map(Layer.read, (*sorted(DATA.glob("tables/*.tsv")), family)), *layers):
            profile = profile.under(layer)
        return profile

    def under(self, layer: Layer) -> Profile:
        rows = dict(self.rows)
        for row in layer.rows:
            earlier = rows.get(row.operator, ())
            kind, _, choice = row.effect.partition(":")
            if kind == LIFT:
                rows[row.operator] = [each for each in earlier if each.effect.partition(":")[0] != choice]
            else:
                rows[row.operator] = _lifted(earlier, row) if kind == ACCEPT else (*earlier, row)
        return Profile(replace(self.facts, **layer.facts), rows)

    def of_kind(self, kind: str) -> dict[str, str]:
        """For each operator with an effect such as `autocast:widest`, the part after the colon."""
        effects = ((row.operator, row.effect.partition(":")) for rows in self.rows.values() for row in rows)
        return {operator: choice for operator, (its_kind, _, choice) in effects if its_kind == kind}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


def _lifted(rows: Sequence[Row], accepting: Row) -> Sequence[Row]:
    if not accepting.dtypes:
        return [row for row in rows if row.dtypes or row.effect == "whole" or ":" in row.effect]

    def narrowed(row: Row) -> Row:
        if accepting.argument not in (ANY, row.argument):
            return row
        return row._replace(dtypes=tuple(dtype for dtype in row.dtypes if dtype not in accepting.dtypes))

    return [narrowed(row) for row in rows if narrowed(row).dtypes or not row.dtypes]
