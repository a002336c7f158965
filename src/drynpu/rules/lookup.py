"""All that is known of one operator, dtype by dtype, for `drynpu rules OPERATOR`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from drynpu.ascend import observed
from drynpu.ascend.profile import ANY, Profile, Row
from drynpu.ascend.rules import RULES
from drynpu.rules import evaluator  # noqa: F401  (importing it records every predicate)
from drynpu.rules.predicates import PREDICATES

DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
_ABOUT_THE_DATA = ("-kernel", "unsigned-random", "float8-fnuz", "documented-dtype", "hccl-dtype", "-reduce-dtype")


@dataclass(frozen=True)
class Verdict:
    verdict: str = "unknown"  # or "accepted", or "refused"
    evidence: str = ""
    rule: str = ""
    argument: str = ""


@dataclass(frozen=True)
class Check:
    """Any rule that is not about the dtype of the data."""

    rule: str
    severity: str
    when: str
    evidence: str


@dataclass
class Entry:
    names: list[str]
    dtypes: dict[str, Verdict]
    checks: list[Check] = field(default_factory=list)
    reaches: list[str] = field(default_factory=list)  # for a composite, the card's overloads


def _is_about_the_data(row: Row) -> bool:
    return bool(row.dtypes) and row.effect.endswith(_ABOUT_THE_DATA)


def by_rows(profile: Profile, operators: Iterable[str]) -> dict[str, Verdict]:
    """The vendor's docs alone settle nothing, so their note leaves a dtype unknown."""
    rows = [row for operator in (*operators, ANY) for row in profile.rows.get(operator, ()) if _is_about_the_data(row)]
    verdicts: dict[str, Verdict] = {}
    for row in sorted(rows, key=lambda row: RULES[row.effect].severity == "note"):
        verdict = "refused" if RULES[row.effect].severity == "error" else "unknown"
        found = Verdict(verdict, row.evidence, row.effect, "" if row.argument == ANY else row.argument)
        verdicts = dict.fromkeys(row.dtypes, found) | verdicts
    return verdicts


def in_order(verdicts: dict[str, Verdict]) -> dict[str, Verdict]:
    return {dtype: verdicts.get(dtype, Verdict()) for dtype in DTYPES}


def _condition(row: Row) -> str:
    argument = "a tensor" if row.argument == ANY else row.argument
    if row.max_rank is not None:
        return f"{argument} has more than {row.max_rank} dimensions"
    return f"{argument} is {' or '.join(row.dtypes)}" if row.dtypes else "always"


def _by_predicates(operator: str) -> dict[str, Verdict]:
    """The adapter's checks of a dtype that hold whatever the other arguments are: their tests always answer."""
    return {
        dtype: Verdict("refused", row.evidence, row.effect, row.argument)
        for test, row, _ in PREDICATES.get(operator, ())
        if row.effect == "adapter-dtype" and test.__annotations__["return"] == "str"
        for dtype in row.dtypes
    }


def checks_of(profile: Profile, operator: str) -> Iterator[Check]:
    for predicate in PREDICATES.get(operator, ()):
        row = predicate.row
        yield Check(row.effect, RULES[row.effect].severity, predicate.test.__name__.replace("_", " "), row.evidence)
    for row in profile.rows.get(operator, ()):
        if row.effect in RULES and not _is_about_the_data(row):
            yield Check(row.effect, RULES[row.effect].severity, _condition(row), row.evidence)
        elif row.effect.startswith("other-chip:"):
            yield Check("other-chip", "error", f"always: it is for {row.effect.partition(':')[2]}", row.evidence)


def _of_overload(profile: Profile, overload: str) -> Entry:
    seen = observed.of_overload(overload)
    verdicts = dict.fromkeys(seen.accepted, Verdict("accepted", observed.evidence()))
    verdicts |= dict.fromkeys(seen.refused, Verdict("refused", observed.evidence()))
    name = overload if "::" in overload else f"aten::{overload}"
    verdicts |= by_rows(profile, [overload]) | _by_predicates(overload)
    return Entry([name], in_order(verdicts), list(checks_of(profile, overload)))


def _of_opinfo(profile: Profile, name: str, seen: observed.Seen) -> Entry:
    verdicts = by_rows(profile, ())
    verdicts |= dict.fromkeys(seen.accepted, Verdict("accepted", observed.evidence()))
    verdicts |= dict.fromkeys(seen.unclear, Verdict("unknown", f"{observed.evidence()}: it failed, for no clear cause"))
    met = by_rows(profile, seen.reaches)
    for dtype in (*seen.refused, *seen.implied):
        verdicts[dtype] = Verdict("refused", observed.evidence(), met.get(dtype, Verdict()).rule)
    checks = dict.fromkeys(
        check for overload in seen.reaches if _is_no_plumbing(overload) for check in checks_of(profile, overload)
    )
    return Entry([f"torch.{name}"], in_order(verdicts), list(checks), [f"aten::{each}" for each in seen.reaches])


def _is_no_plumbing(overload: str) -> bool:
    """Nearly every composite makes and copies tensors."""
    return not overload.startswith(("empty", "copy_", "_to_copy", "contiguous", "clone"))


def entries(profile: Profile, overloads: Sequence[str], api: str = "") -> list[Entry]:
    """The overloads, those with one answer together. The runs of `api`, an OpInfo's name, answer for a composite."""
    found: list[Entry] = []
    for entry in (_of_overload(profile, overload) for overload in overloads):
        if same := next((each for each in found if (each.dtypes, each.checks) == (entry.dtypes, entry.checks)), None):
            same.names += entry.names
        else:
            found.append(entry)
    nothing = in_order(by_rows(profile, ()))
    found.sort(key=lambda entry: entry.dtypes == nothing)
    opinfos = observed.of_opinfos()
    variants = [name for name in opinfos if api and api in (name, name.rpartition(".")[0])]
    composites = [_of_opinfo(profile, name, opinfos[name]) for name in variants]
    if _with_verdict(found, "accepted") and _with_verdict(composites, "refused") <= _with_verdict(found, "refused"):
        return found
    return composites + [entry for entry in found if not composites or entry.dtypes != nothing or entry.checks]


def _with_verdict(found: list[Entry], verdict: str) -> set[str]:
    return {dtype for entry in found for dtype, known in entry.dtypes.items() if known.verdict == verdict}
