"""A pytest run with the device: activation before it, and its findings, per test, after it."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from drynpu import activation
from drynpu.errors import DrynpuError
from drynpu.findings import record, spool
from drynpu.findings.collection import Collection
from drynpu.findings.policy import Policy
from drynpu.findings.reporting import Reporting
from drynpu.options import PREFIX_VARIABLE, PYTEST_PREFIX, given_for, spelled, variables_of
from drynpu.recording import layer
from drynpu.settings import Settings

_WORKER_VARIABLE = "DRYNPU_XDIST_WORKER"


class DryRunSession:
    def __init__(self, config: pytest.Config, values: Mapping[str, Any]) -> None:
        self._collection: Collection | None = None
        self._lines: list[str] = []
        self._has_reported = self._has_findings = False
        # The process may go on to hold another session.
        names = [*variables_of("policy"), *variables_of("reporting"), PREFIX_VARIABLE]
        self._variables = {name: os.environ.get(name) for name in names}
        config.add_cleanup(self._leave)
        os.environ[PREFIX_VARIABLE] = PYTEST_PREFIX
        try:
            self._start(config, values)
        except DrynpuError as error:
            raise DrynpuError(spelled(str(error))) from None

    def _start(self, config: pytest.Config, values: Mapping[str, Any]) -> None:
        reporting = None
        # A worker records for the process that started it.
        if not (os.environ.pop(_WORKER_VARIABLE, None) or config.known_args_namespace.help):
            arguments = list(map(str, config.invocation_params.args))
            inputs = [*_without_reports(arguments), *([str(config.inipath)] if config.inipath else [])]
            targets = [str(config.rootpath)]
            reporting = Reporting(["pytest", *arguments], inputs, targets, **given_for("reporting", values))
        policy = Policy.read(**given_for("policy", values))
        policy.export()
        activation.activate(**given_for("machine", values), **given_for("activation", values), has_launcher=True)
        if reporting:
            self._collection = Collection(reporting, layer.in_use(Settings.read()))
            self._collection.watch()
            record.record_in(self._collection.folder)

    def pytest_report_header(self) -> str:
        return f"drynpu: simulating {Settings.read()}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        self._variables[_WORKER_VARIABLE] = None
        os.environ[_WORKER_VARIABLE] = "1"

    # The innermost wrapper: after xdist's workers have ended, and before the terminal's summary.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        status = self._finish(int(session.exitstatus))
        session.exitstatus = session.exitstatus or status

    def _finish(self, status: int, incomplete: str | None = None) -> int:
        if not self._collection or self._has_reported:
            return status
        report, problems = self._collection.finish(status, incomplete)
        self._lines = [*self._collection.reporting.lines(report, by_test=True), *problems]
        self._has_reported, self._has_findings = True, bool(report.new_findings())
        return report.exit_status or (pytest.ExitCode.USAGE_ERROR if problems else 0)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._has_findings:
            terminalreporter.section("drynpu findings")
        while self._lines:
            terminalreporter.write_line(self._lines.pop(0))

    def _leave(self) -> None:
        if sys.exc_info()[1]:  # as when a conftest.py fails
            self._finish(pytest.ExitCode.USAGE_ERROR, "pytest stopped before its session")
        for line in self._lines:  # as with --no-summary
            print(line)
        for name, value in self._variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        if self._collection:
            self._collection.close()  # no session may have run, as with --help
            record.record_in(self._collection.outer)


class Outcomes:
    """Tells the launcher which tests passed, and so expected the refusals that they met."""

    def __init__(self) -> None:
        self._folder = Path(os.environ[spool.VARIABLE])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or report.skipped or report.when == "call":
            spool.note_test(self._folder, report.nodeid, report.failed)


def _without_reports(arguments: Sequence[str]) -> list[str]:
    flag = f"{PYTEST_PREFIX}report"
    pairs = zip(["", *arguments], arguments, strict=False)
    return [argument for previous, argument in pairs if previous != flag and not argument.startswith(flag)]
