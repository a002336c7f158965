"""Where a recording and the dry run answer the same calls differently, and the rows that would close each gap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from drynpu.ascend.profile import LIFT, TAKES, Profile, Row
from drynpu.recording import catalogue, outcomes
from drynpu.recording.catalogue import TRANSPOSED, TRIED
from drynpu.recording.file import Recording
from drynpu.recording.outcomes import RAN, REFUSED, UNPLACED, Outcome

ALL = "all"  # in the place of a dtype
EVIDENCE = "the recording"
_PLACES = {True: "ran on the host", False: "ran on the card"}

Pairs = dict[int, tuple[Outcome, Outcome]]  # by call: the card's outcome, and ours


@dataclass(frozen=True)
class Difference:
    operator: str
    dtype: str
    card: str
    ours: str
    row: Row | None = None
    why_not: str = ""  # the reason that a run with the recording still differs
    calls: tuple[int, ...] = ()  # those that the row has to change, if it is about a dtype
    is_latent: bool = False  # the two agree, but may not once the rows for a composite's steps have changed


def between(card: Recording, ours: Recording, profile: Profile) -> list[Difference]:
    by_operator: dict[str, dict[str, Pairs]] = defaultdict(lambda: defaultdict(dict))
    for trial, outcome in card.outcomes.items():
        if trial in ours.outcomes and outcome["outcome"] != UNPLACED:
            by_operator[trial.operator][trial.dtype][trial.call] = outcome, ours.outcomes[trial]
    found: list[Difference] = []
    for operator, by_dtype in by_operator.items():
        found += _of_layout(operator, by_dtype.pop(TRANSPOSED, {}), profile)
        found += _of_place(operator, [pair for pairs in by_dtype.values() for pair in pairs.values()])
        for dtype in by_dtype:
            found += _of_dtype(operator, dtype, by_dtype)
    # A composite only repeats what its steps do. For rows about dtypes, a trial shows that: see probing/fitting.py.
    differing = {(each.operator, each.dtype) for each in found if not each.is_latent}
    changed_dtypes = {each.dtype for each in found if each.calls and not each.is_latent}

    def is_kept(each: Difference) -> bool:
        if each.calls:
            return each.dtype in changed_dtypes
        return not any((step, each.dtype) in differing for step in catalogue.entries()[each.operator].steps)

    return list(filter(is_kept, found))


def _ran(outcome: Outcome) -> bool:
    return bool(outcome["outcome"] == RAN)


def _ours(outcome: Outcome) -> str:
    if _ran(outcome):
        return RAN
    return f"refused [{outcome['rule']}]" if "rule" in outcome else f"the host's kernel: {outcomes.described(outcome)}"


def _result_dtypes(outcome: Outcome, dtype: str) -> list[str]:
    return [dtype if result["dtype"] == TRIED else result["dtype"] for result in outcome.get("results", ())]


def _of_dtype(operator: str, dtype: str, by_dtype: dict[str, Pairs]) -> Iterator[Difference]:
    pairs = by_dtype[dtype]
    calls = tuple(index for index, (card, ours) in pairs.items() if _ran(card) != _ran(ours))
    if not calls:
        for pair in pairs.values():
            theirs, ours = (" ".join(_result_dtypes(outcome, dtype)) for outcome in pair)
            if theirs != ours:
                yield Difference(operator, dtype, f"gave {theirs}", f"gave {ours}", why_not="results are torch's")
                break
        card, kinds = next(iter(pairs.values()))[0], {theirs["outcome"] for theirs, _ in pairs.values()}
        if kinds == {RAN} or (kinds == {REFUSED} and all(_is_valid(operator, index, by_dtype) for index in pairs)):
            row, ours = _row(operator, dtype, min(pairs), card), "follows its steps"
            yield Difference(operator, dtype, outcomes.described(card), ours, row, calls=tuple(pairs), is_latent=True)
        return
    card, own = pairs[calls[0]]
    found = Difference(operator, dtype, outcomes.described(card), _ours(own))
    if card["outcome"] not in (RAN, REFUSED):
        yield replace(found, why_not="it is no parameter error")
    elif len({theirs["outcome"] for theirs, _ in pairs.values()}) > 1:
        yield replace(found, why_not="it depends on another argument")
    elif not _ran(card) and not all(_is_valid(operator, index, by_dtype) for index in calls):
        yield replace(found, why_not="its control failed too")
    elif _ran(card) and "rule" not in own:
        yield replace(found, why_not="the host cannot compute it")
    else:
        yield replace(found, row=_row(operator, dtype, calls[0], card), calls=calls)


def _is_valid(operator: str, index: int, by_dtype: dict[str, Pairs]) -> bool:
    """Whether the dtype is to blame: the card ran the call's control, or refused that and ran another dtype."""
    answers = {dtype: pairs[index][0] for dtype, pairs in by_dtype.items() if index in pairs}
    control = answers.get(catalogue.entries()[operator].control, {})
    return control.get("outcome") in (RAN, REFUSED) and any(map(_ran, answers.values()))


def _row(operator: str, dtype: str, index: int, card: Outcome) -> Row:
    is_kernels = card.get("code") == outcomes.BAD_PARAMETER
    effect = TAKES if _ran(card) else "recorded-kernel" if is_kernels else "recorded-check"
    argument, *alike = catalogue.varied(catalogue.entries()[operator].calls[index])
    return Row(
        operator, effect, EVIDENCE, argument, (dtype,), kernel=card.get("kernel", ""),
        accepted=",".join(card.get("takes", ())), unpromoted=True, alike=tuple(alike),
    )  # fmt: skip


def _of_place(operator: str, pairs: list[tuple[Outcome, Outcome]]) -> Iterator[Difference]:
    both_ran = [pair for pair in pairs if all(map(_ran, pair))]
    card, ours = (any(pair[side].get("host") for pair in both_ran) for side in (0, 1))
    if card != ours:
        row = Row(operator, "host-fallback" if card else f"{LIFT}:host-fallback", EVIDENCE)
        yield Difference(operator, ALL, _PLACES[card], _PLACES[ours], row)


def _layouts(are_contiguous: list[bool]) -> str:
    return "gave " + " ".join("contiguous" if each else "strided" for each in are_contiguous)


def _of_layout(operator: str, pairs: Pairs, profile: Profile) -> Iterator[Difference]:
    for pair in (pair for pair in pairs.values() if all(map(_ran, pair))):
        card, ours = ([result["contiguous"] for result in outcome.get("results", ())] for outcome in pair)
        if card == ours or len(card) != len(ours):
            continue
        found = Difference(operator, TRANSPOSED, _layouts(card), _layouts(ours))
        has_row = any(row.effect in ("layout:contiguous", "layout:first") for row in profile.rows.get(operator, ()))
        if "::" not in operator and (all(card) or (card[0] and not has_row)):
            yield replace(found, row=Row(operator, f"layout:{'contiguous' if all(card) else 'first'}", EVIDENCE))
        elif has_row and not card[0]:
            yield replace(found, row=Row(operator, f"{LIFT}:layout", EVIDENCE))
        else:
            yield replace(found, why_not="no row gives these strides")
        return
