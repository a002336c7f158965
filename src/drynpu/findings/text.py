"""A report as lines for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from drynpu.findings.report import Exercised, Finding, Fit, Holder, RecordingUsed, Report
from drynpu.options import spelled

MAX_SHOWN = 30  # findings in a run's summary; a report file has them all
_MAX_NAMED = 5  # fused operators, and collectives, in the last line
_MOST_LINES = 5  # that hold memory, in the summary
_NOTABLE = 64 * 2**20
PART_NAMES = {
    "parameters": "parameters",
    "optimizer_state": "optimizer state",
    "gradients": "gradients",
    "collectives": "collectives' buffers",
    "activations": "activations",
    "temporaries": "the optimizer's temporaries",
    "padding": "the blocks' padding",
    "fragmentation": "fragmentation and cache",
}


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def relative(file: str, root: str | None = None) -> str:
    try:
        return str(Path(file).relative_to(root or Path.cwd()))
    except (ValueError, OSError):
        return file


def place_of(finding: Finding | Holder) -> str:
    place = f"{relative(finding.file)}:{finding.line}" if finding.file else "(no line of yours)"
    return f"{place}, in {relative(finding.library_file)}:{finding.library_line}" if finding.library_file else place


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def headline(report: Report) -> str:
    new = report.new_findings()
    errors, accepted = sum(finding.severity == "error" for finding in new), len(report.findings) - len(new)
    found = f"{counted(errors, 'error')}, {counted(len(new) - errors, 'note')}"
    if not (new or report.incomplete):
        found = "no new findings" if accepted else "no findings"
    parts = [found + (f", {accepted:,} accepted by the baseline" if accepted else ""), *_what_ran(report)]
    parts = ["shapes only, so no value was tested", *parts] if report.shapes_only else parts
    parts += [f"with {recording_name(report.recording)}"] if report.recording else []
    return "; ".join([f"incomplete, since {report.incomplete}", *parts] if report.incomplete else parts)


def recording_name(used: RecordingUsed) -> str:
    card = f"{used.machine['chip'] or 'a card'}, CANN {used.machine['cann'] or 'unknown'}"
    origin = "simulated, not from a card" if used.simulated else card
    return f"the recording {used.name} ({origin})"


def _what_ran(report: Report) -> Iterator[str]:
    if scanned := report.scanned:
        skipped = f", {len(scanned.skipped):,} skipped" if scanned.skipped else ""
        yield f"{counted(scanned.files, 'file')} scanned{skipped}"
    elif report.memory:
        peaks = (
            f"npu:{use.card} {format_size(use.peak_reserved)} of {format_size(use.capacity)}"
            for use in report.fullest_cards()
        )
        yield f"peak memory {', '.join(peaks)}"
        if report.fit and is_about_size(report):
            yield verdict(report.fit)
        yield _calls(report.exercised)
    elif report.exercised:
        yield _calls(report.exercised)
    elif not report.incomplete:
        yield "the npu was not used"


def _calls(exercised: Exercised) -> str:
    parts = []
    for noun, counts in (("fused operator call", exercised.fused_operators), ("collective", exercised.collectives)):
        names = [f"{name} {counts[name]:,}" for name in sorted(counts, key=lambda name: (-counts[name], name))]
        listed = ", ".join([*names[:_MAX_NAMED], "..."] if names[_MAX_NAMED:] else names)
        parts += [f"{counted(sum(counts.values()), noun)} ({listed})"] if counts else []
    others = counted(exercised.other_operators, "other operator call" if parts else "operator call")
    return f"ran {', '.join([*parts, others])}" if exercised else "nothing was computed on the npu"


def is_about_size(report: Report) -> bool:
    """Whether the summary explains the memory. For a few stray tensors that is noise."""
    has_a_model = any(use.parts.get("parameters") for use in report.memory)
    is_tight = bool(report.fit and report.fit.verdict in ("close", "does not fit"))
    return report.shapes_only or has_a_model or is_tight or any(use.peak_reserved >= _NOTABLE for use in report.memory)


def verdict(fit: Fit) -> str:
    if fit.verdict == "does not fit":
        lacking = f", by {'at least ' * fit.is_lower_bound}{format_size(-fit.spare)}" if fit.spare < 0 else ""
        return f"it does not fit{lacking}"
    cause = "the job took only one step" if fit.may_grow_by else "the job ended early"
    cause = "the job went on after it ran out of memory" if fit.was_refused else cause
    return {
        "fits": f"it fits, with {format_size(fit.spare)} to spare",
        "close": f"it is close to the limit, with only {format_size(fit.spare)} to spare",
        "unknown": f"whether it fits is unknown, since {cause}",
    }[fit.verdict]


def advice(report: Report, fit: Fit) -> Iterator[str]:
    if fit.verdict == "does not fit":
        yield f"It needs {'at least ' * fit.is_lower_bound}{format_size(fit.needed)}."
        if fit.is_lower_bound and not any(each.kept_going for each in report.findings if each.rule == "out-of-memory"):
            yield spelled("With --keep-going it runs on, and tells how much it needs.")
    if fit.may_grow_by:
        yield f"A second step starts with what the first has left, and can need {format_size(fit.may_grow_by)} more."
    yield f"Not counted: {', and '.join(fit.not_counted)}."
    if fit.verdict == "close":
        yield "They may take what is left, so do not count on it."


def _peak(report: Report, fit: Fit) -> Iterator[str]:
    use = next(use for use in report.memory if (use.card, use.pid) == (fit.card, fit.pid))

    def rows(sizes: Iterator[tuple[int, str]]) -> list[str]:
        return [f"  {format_size(size):>11}  {name}" for size, name in sizes if size > use.peak_allocated / 1000]

    yield f"the peak on npu:{use.card} is {format_size(use.peak_reserved)}:"
    yield from rows((size, PART_NAMES[name]) for name, size in use.parts.items())
    if lines := rows((holder.bytes, place_of(holder)) for holder in use.lines[:_MOST_LINES]):
        yield from ("the lines that hold the most of it:", *lines)
    yield " ".join(advice(report, fit))


def remarks(report: Report, most: int | None = None) -> Iterator[str]:
    """What else the reader has to know, beside the findings."""
    if report.as_rank:
        yield "rank {} of {} ran alone, and the others are assumed to do as it does".format(*report.as_rank)
    if stop := report.stopped:
        place = f" at {relative(stop.file)}:{stop.line}" if stop.file else ""
        steps = "" if stop.as_asked else f" (after {counted(stop.steps, 'optimizer step')})"
        yield f"the job was stopped{place} {stop.reason}{steps}"
        if not (stop.as_asked or stop.steps):
            yield "if the job had yet to train, give it an output folder of its own, or leave out that save"
    for file, reason in report.scanned.skipped.items() if report.scanned else ():
        yield f"skipped {relative(file)}: {reason}"
    for entry in report.no_longer_found[:most]:
        place = f" at {relative(entry.path)}:{entry.line}" if entry.path else ""
        yield f"the baseline's [{entry.rule}]{place} no longer occurs"
    if most and len(report.no_longer_found) > most:
        yield f"... and {len(report.no_longer_found) - most} more of the baseline no longer occur"
    if rules := sorted({finding.rule for finding in report.findings if finding.fails and not finding.kept_going}):
        yield f"the exit status is not 0 because of {', '.join(rules)}"
    if report.npu_required and not report.exercised:
        yield spelled("nothing was computed on the npu, which --require-npu demands. Did the program find the device?")


def summary(report: Report, by_test: bool = False) -> Iterator[str]:
    """One line for a clean run."""
    rows = [
        (test, finding, count)
        for finding in sorted(report.new_findings(), key=lambda finding: (not finding.fails, finding.expected))
        for test, count in ((by_test and finding.tests) or {"": finding.count}).items()
    ]
    most = None if report.scanned else MAX_SHOWN
    shown = sorted(rows[:most], key=lambda row: (row[0], row[1].file or "", row[1].line or 0))
    for (test, place), group in groupby(shown, key=lambda row: (row[0], place_of(row[1]))):
        yield printable(f"{test}, at {place}" if test else place)
        for _, finding, count in group:
            ranks = f", rank {', '.join(map(str, finding.ranks))}" if finding.ranks else ""
            times = "" if report.scanned else f" ({counted(count, 'time')}{ranks})"
            yield printable(f"  {finding.severity} [{finding.rule}] {finding.message}{times}")
            yield printable(f"    {finding.cure}")
    if len(rows) > len(shown):
        yield spelled(f"... and {len(rows) - len(shown)} more, which --report lists")
    yield from last_lines(report, most)


def last_lines(report: Report, most: int | None = None) -> Iterator[str]:
    peak = _peak(report, report.fit) if report.fit and is_about_size(report) else ()
    return map(printable, [*peak, *remarks(report, most), f"drynpu: {headline(report)}"])


def printable(text: str) -> str:
    """A file's or a test's name cannot steer the terminal, start a line of its own, or be a command to a CI runner."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text).replace("##[", "## [")
    return f"./{text}" if text.lstrip().startswith("::") else text
