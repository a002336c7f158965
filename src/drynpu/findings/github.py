"""A report for GitHub Actions: annotations in the log, and a step's summary in Markdown."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from drynpu.findings import text
from drynpu.findings.report import Finding, Report
from drynpu.options import spelled

_MAX_SUMMARY_BYTES = 900_000  # the runner drops a step's whole summary past 1 MiB


def log_lines(report: Report) -> Iterator[str]:
    yield ""  # the job may have left a line open, and a command has to start one
    for finding in _worst_first(report):
        fields = {"title": f"drynpu {finding.rule}"}
        if finding.file:
            file = text.relative(finding.file, os.environ.get("GITHUB_WORKSPACE"))
            fields = {"file": file, "line": str(finding.line), **fields}
        listed = ",".join(
            f"{key}={_escape(value).replace(':', '%3A').replace(',', '%2C')}" for key, value in fields.items()
        )
        # The runner keeps ten annotations of a kind. Of the others, its log has only the message.
        message = f"{finding.message} ({text.counted(finding.count, 'time')}). {finding.cure}"
        message += f" [{finding.rule}] at {text.place_of(finding)}"
        yield f"::{_level(finding)} {listed}::{_escape(message)}"
    if report.incomplete or (report.npu_required and not report.exercised):
        yield f"::error title=drynpu::{_escape(text.headline(report))}"
    yield from text.last_lines(report)


def step_summary(report: Report) -> str:
    lines = ["", "### drynpu", "", _plain(text.headline(report)), ""]
    findings = _worst_first(report)
    body = ["| Where | Severity | Rule | What | Cure | Count |", "|---|---|---|---|---|---|"] if findings else []
    for finding in findings:
        severity = "expected" if _level(finding) == "notice" else finding.severity
        cells = text.place_of(finding), severity, finding.rule, finding.message, finding.cure, str(finding.count)
        body.append(f"| {' | '.join(map(_plain, cells))} |")
    size = 0
    for line in [*body, "", *(f"- {_plain(remark)}" for remark in text.remarks(report))]:
        if (size := size + len(line.encode()) + 1) > _MAX_SUMMARY_BYTES:
            lines += ["", _plain(spelled("There is no room for more; --report lists them all."))]
            break
        lines.append(line)
    return "\n".join(lines) + "\n"


def _level(finding: Finding) -> str:
    if finding.fails or (finding.severity == "error" and not finding.expected):
        return "error"
    return "notice" if finding.expected else "warning"


def _worst_first(report: Report) -> list[Finding]:
    return sorted(report.new_findings(), key=lambda finding: ("error", "warning", "notice").index(_level(finding)))


def _escape(value: str) -> str:
    return text.printable(value.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _plain(value: str) -> str:
    """With no markup, mention or link. An underscore inside a word is none."""
    special = r"[\\`*\[\]<>&|~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", text.printable(value))
