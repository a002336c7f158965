"""Whether a job fits its cards, and what the peak is made of. It reads a sheet of `memory/breakdown.cpp`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum

from drynpu.findings.locate import NOWHERE, Place
from drynpu.findings.report import CardUse, Fit, Holder, Report

CLOSE_SHARE = 0.1  # of the capacity, for what is not counted
NOT_COUNTED = ["the kernels' workspace", "the runtime's own share, with HCCL's buffers"]
MOST_HOLDERS = 10


class Part(IntEnum):
    """A block that has several labels keeps the latest of these."""

    ACTIVATIONS = 0
    TEMPORARIES = 1
    COLLECTIVES = 2
    GRADIENTS = 3
    OPTIMIZER_STATE = 4
    PARAMETERS = 5
    GATHERED = 6  # parameters, whole for a moment: they count as collectives' buffers


# As the report names them, from the bottom of its plot.
PARTS = ("parameters", "optimizer_state", "gradients", "collectives", "activations", "temporaries")

_SPANS, _LINES, _MOMENT = 256, 1024, 2 + len(Part)
_NOW = 3
_PEAK, _FIRST_SPAN = _NOW + _MOMENT, _NOW + 2 * _MOMENT
_FIRST_LINE = _FIRST_SPAN + _SPANS * 2 * _MOMENT
SHEET_WORDS = _FIRST_LINE + 3 * _LINES
PEAK_TOTAL = _PEAK + 1


def describe(use: CardUse, sheet: Sequence[int], lines: Mapping[int, tuple[Place, Place]]) -> None:
    start, width, use.needed_when_refused = sheet[:_NOW]
    use.parts = dict(zip(PARTS, _parts(sheet, _PEAK), strict=True))
    # The smallest blocks are on no sheet, and are little else.
    use.parts["padding"] = use.peak_allocated - sum(use.parts.values())
    use.parts["fragmentation"] = use.peak_reserved - use.peak_allocated
    for number, most in enumerate(range(_FIRST_SPAN, _FIRST_LINE, 2 * _MOMENT)):
        if sheet[last := most + _MOMENT]:
            seconds = (start + number * width) / 1e9
            use.parts_timeline += [[seconds, *_parts(sheet, most)], [seconds + width / 1e9, *_parts(sheet, last)]]
    for number in range(1, _LINES):
        now, at_peak, changed_after = sheet[_FIRST_LINE + 3 * number :][:3]
        place, library = lines.get(number, (NOWHERE, NOWHERE))
        if (size := at_peak if changed_after == sheet[_PEAK] else now) and place[0]:
            use.lines.append(Holder(size, *place, library[0] or None, library[1] or None))
    use.lines = sorted(use.lines, key=lambda holder: -holder.bytes)[:MOST_HOLDERS]


def _parts(sheet: Sequence[int], moment: int) -> list[int]:
    sizes = list(sheet[moment + 2 : moment + _MOMENT])
    sizes[Part.COLLECTIVES] += sizes[Part.GATHERED]
    return [sizes[Part[name.upper()]] for name in PARTS]


def judge(report: Report) -> Fit | None:
    """Of the card with the least room."""
    if not report.memory:
        return None
    has_failed = any(finding.rule == "out-of-memory" and not finding.expected for finding in report.findings)

    def needed(use: CardUse) -> int:
        return max(use.peak_reserved, use.needed_when_refused if has_failed else 0)

    use = max(report.memory, key=lambda use: (use.needed_when_refused > 0, needed(use) - use.capacity))
    spare, was_refused = use.capacity - needed(use), use.needed_when_refused > 0
    stopped_early = bool(report.stopped and not (report.stopped.as_asked or report.stopped.steps))
    is_partial = bool(report.exit_status or report.incomplete or stopped_early)
    growth = _kept_from_a_step(use) if report.stopped and report.stopped.steps == 1 else 0
    if spare < 0 or (was_refused and has_failed):
        verdict = "does not fit"
    elif is_partial or was_refused or growth > spare:
        verdict = "unknown"
    else:
        verdict = "close" if spare - growth < CLOSE_SHARE * use.capacity else "fits"
    is_bound = is_partial or growth > 0
    return Fit(verdict, use.card, use.pid, use.capacity, needed(use), spare, is_bound, was_refused, growth, NOT_COUNTED)


def _kept_from_a_step(use: CardUse) -> int:
    """The first step's passes ran without these, and the second's may run with them."""
    columns = [1 + PARTS.index(name) for name in ("optimizer_state", "gradients")]
    return int(sum(max((point[column] for point in use.parts_timeline), default=0) for column in columns))
