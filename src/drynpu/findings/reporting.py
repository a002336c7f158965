"""What becomes of the findings of a run or a scan: which are new, which fail it, and where they are written."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from drynpu.ascend.rules import RULES, known_rule_names
from drynpu.errors import DrynpuError
from drynpu.findings import github, text
from drynpu.findings.baseline import Baseline, portable_paths
from drynpu.findings.report import REPORT_VERSION, Finding, Report
from drynpu.findings.report_file import ReportFile
from drynpu.masking import Secrets
from drynpu.options import spelled, variables_of
from drynpu.settings import is_on
from drynpu.version import __version__

_UNFINISHED = "the run has not ended, or it ended before it could report"


class Reporting:
    """Checks its options before the job, so that a report cannot be lost after a long one.

    `targets` are the files and folders that the command is about. Any of its `arguments` may name another input.
    """

    def __init__(
        self,
        command: Sequence[str],
        arguments: Sequence[str],
        targets: Sequence[str],
        *,
        report: Sequence[str] | None = None,
        format: str | None = None,
        fail_on: Sequence[str] | None = None,
        baseline: str | None = None,
        require_npu: bool | None = None,
        recording: str | None = None,
        formats: Sequence[str] = ("text", "github"),
    ) -> None:
        self._requires_npu = require_npu is not None and is_on("DRYNPU_REQUIRE_NPU", require_npu)  # a scan has none
        # Taken out, or a launcher inside the job would write to the same files, and fail for the whole job's reasons.
        variables = {name: os.environ.pop(name, "") for name in variables_of("reporting")}
        baseline = baseline if baseline is not None else variables["DRYNPU_BASELINE"] or None
        self._secrets = Secrets(command)
        self._roots = _roots(targets)
        own_inputs = filter(None, [baseline, recording or os.environ.get("DRYNPU_RECORDING")])
        inputs = [*_possible_names(arguments), *map(os.path.expanduser, own_inputs)]
        names = report or filter(None, variables["DRYNPU_REPORT"].split(os.pathsep))
        self.files = [ReportFile(name, inputs) for name in names]
        unfinished = Report(self._secrets.arguments, exit_status=1, incomplete=_UNFINISHED)
        for file in self.files:
            if file.holds_a_report:
                file.write(_content(unfinished, file.is_json))
        self.format = (format or variables["DRYNPU_FORMAT"] or "text").strip().lower()
        if self.format not in formats:
            raise DrynpuError(f"unknown format {self.format!r}. Choose {' or '.join(formats)}.")
        self._step_summary = os.environ.get("GITHUB_STEP_SUMMARY") if self.format == "github" else None
        self._fail_on = known_rule_names([*(fail_on or ()), variables["DRYNPU_FAIL_ON"]], [*RULES, "note", "error"])
        self.baseline = None if baseline is None else Baseline(Path(os.path.expanduser(baseline)), self._roots)

    def judge(self, report: Report) -> None:
        """Marks the findings, and sets the exit status by them."""
        report.command = self._secrets.arguments
        report.findings.sort(key=lambda f: (f.severity != "error", f.file or "", f.line or 0, f.rule))
        if self.baseline:
            self.baseline.accept(report)
        for finding in report.findings:
            is_chosen = bool(self._fail_on & {finding.rule, finding.severity, "note"})
            finding.fails = (finding.fails or is_chosen) and not finding.accepted
            finding.path = finding.file and portable_paths(finding.file, self._roots)[0]
            finding.cure = spelled(finding.cure)
            self._mask(finding)
        report.npu_required = self._requires_npu
        fails = any(finding.fails for finding in report.findings) or (self._requires_npu and not report.exercised)
        report.exit_status = report.exit_status or int(fails)

    def _mask(self, finding: Finding) -> None:
        finding.message = self._secrets.mask(finding.message)
        tests, finding.tests = finding.tests, {}
        for test, count in ((self._secrets.mask(test), count) for test, count in tests.items()):
            finding.tests[test] = finding.tests.get(test, 0) + count

    def write(self, report: Report) -> list[str]:
        """Tries every file, and returns what went wrong."""
        problems = []
        for file in self.files:
            try:
                file.write(_content(report, file.is_json))
            except DrynpuError as error:
                problems.append(str(error))
        if self._step_summary:
            try:
                with open(self._step_summary, "a", encoding="utf-8") as summary:
                    summary.write(github.step_summary(report))
            except OSError as error:
                problems.append(f"cannot write GITHUB_STEP_SUMMARY ({self._step_summary}): {error.strerror}.")
        return [f"drynpu: error: {problem}" for problem in problems]

    def lines(self, report: Report, by_test: bool = False) -> list[str]:
        if self.format == "json":
            return [_content(report, is_json=True).rstrip()]
        return list(github.log_lines(report) if self.format == "github" else text.summary(report, by_test))


def _content(report: Report, is_json: bool) -> str:
    if is_json:
        facts = {"version": REPORT_VERSION, "drynpu": __version__, "simulated": True, **dataclasses.asdict(report)}
        return json.dumps(facts, indent=1) + "\n"
    from drynpu.findings import page  # jinja2 is slow to import

    return page.render(report)


def _roots(targets: Sequence[str]) -> list[str]:
    """What a file's path is counted from, outside a git checkout."""
    try:
        folders = [os.path.abspath(name if os.path.isdir(name) else os.path.dirname(name)) for name in targets]
        return [*([os.path.commonpath(folders)] if folders else []), os.getcwd()]
    except FileNotFoundError:  # the working folder is gone
        return []


def _possible_names(arguments: Sequence[str]) -> Iterator[str]:
    """As in `--config=a.json`, `-ca.json`, `@a.json` and `sh -c "train <a.json"`."""
    for argument in arguments:
        words = {argument, argument.partition("=")[2], *re.split(r"""[\s=,;:@<>()\[\]'"]+""", argument)}
        words |= {argument[2:]} if argument.startswith("-") else set()
        # Within a longer text, `.` and `/` are hardly folders.
        yield from (os.path.expanduser(word) for word in words if word.strip("./") or word == argument != "")
