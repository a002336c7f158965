"""A report as lines for a terminal, or as GitHub's annotations."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from drynpu.findings.merge import Finding, Report

MAX_SHOWN = 30  # findings in a summary; a report file has them all


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def relative(file: str, root: str | None = None) -> str:
    try:
        return str(Path(file).relative_to(root or Path.cwd()))
    except (ValueError, OSError):
        return file


def place_of(finding: Finding) -> str:
    return f"{relative(finding.file)}:{finding.line}" if finding.file else "(no line of yours)"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def headline(report: Report) -> str:
    found = f"{_counted(report.count('error'), 'error')}, {_counted(report.count('note'), 'note')}"
    peaks = [
        f"npu:{use.card} {format_size(use.peak_reserved)} of {format_size(use.capacity)}"
        for use in report.fullest_cards()
    ]
    memory = f"peak memory {', '.join(peaks)}" if peaks else "the npu was not used"
    return f"{found if report.findings else 'no findings'}; {memory}"


def summary(report: Report, by_test: bool = False) -> Iterator[str]:
    """One line for a clean run."""
    rows = [
        (test, finding, count)
        for finding in report.findings
        for test, count in ((by_test and finding.tests) or {"": finding.count}).items()
    ]
    shown = sorted(rows[:MAX_SHOWN], key=lambda row: (row[0], row[1].file or "", row[1].line or 0))
    for (test, place), group in groupby(shown, key=lambda row: (row[0], place_of(row[1]))):
        yield _printable(f"{test}, at {place}" if test else place)
        for _, finding, count in group:
            ranks = f", rank {', '.join(map(str, finding.ranks))}" if finding.ranks else ""
            yield _printable(
                f"  {finding.severity} [{finding.rule}] {finding.message} ({_counted(count, 'time')}{ranks})"
            )
            yield f"    {finding.cure}"
    if len(rows) > MAX_SHOWN:
        yield f"... and {len(rows) - MAX_SHOWN} more, which a report file lists"
    yield f"drynpu: {headline(report)}"


def github_annotations(report: Report) -> Iterator[str]:
    for finding in report.findings:
        fields = {"title": f"drynpu {finding.rule}"}
        if finding.file:
            fields = {
                "file": relative(finding.file, os.environ.get("GITHUB_WORKSPACE")),
                "line": str(finding.line),
                **fields,
            }
        listed = ",".join(
            f"{key}={_escape(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in fields.items()
        )
        text = f"{finding.message} ({_counted(finding.count, 'time')}). {finding.cure}"
        yield f"::{'error' if finding.severity == 'error' else 'warning'} {listed}::{_escape(text)}"
    yield f"drynpu: {headline(report)}"


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _printable(text: str) -> str:
    """A file's or a test's name cannot steer the terminal, or start a line of its own."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return f"./{text}" if text.startswith("::") else text
