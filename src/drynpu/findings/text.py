"""A report as lines for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from drynpu.findings.report import Exercised, Finding, Report
from drynpu.options import spelled

MAX_SHOWN = 30  # findings in a run's summary; a report file has them all
_MAX_NAMED = 5  # fused operators, and collectives, in the last line


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def relative(file: str, root: str | None = None) -> str:
    try:
        return str(Path(file).relative_to(root or Path.cwd()))
    except (ValueError, OSError):
        return file


def place_of(finding: Finding) -> str:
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
    return "; ".join([f"incomplete, since {report.incomplete}", *parts] if report.incomplete else parts)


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


def remarks(report: Report, most: int | None = None) -> Iterator[str]:
    """What else the reader has to know, beside the findings."""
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
    return map(printable, [*remarks(report, most), f"drynpu: {headline(report)}"])


def printable(text: str) -> str:
    """A file's or a test's name cannot steer the terminal, start a line of its own, or be a command to a CI runner."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text).replace("##[", "## [")
    return f"./{text}" if text.lstrip().startswith("::") else text
