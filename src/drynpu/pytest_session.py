"""A pytest run with the device: activation before it, and its findings, per test, after it."""

from __future__ import annotations

import argparse
import os
from collections.abc import Generator
from typing import Any

import pytest

from drynpu import activation
from drynpu.errors import DrynpuError
from drynpu.findings.collection import Collection
from drynpu.findings.merge import Report
from drynpu.findings.policy import SPOOL_VARIABLE, Policy
from drynpu.settings import Settings


class DryRunSession:
    def __init__(self, options: argparse.Namespace) -> None:
        self._report: Report | None = None
        self._problem = ""
        self._collection = Collection(options.drynpu_report or (), options.drynpu_format)
        Policy.read(options.drynpu_allow or (), options.drynpu_keep_going).export()
        activation.activate(
            chip=options.drynpu_chip,
            devices=options.drynpu_devices,
            memory=options.drynpu_memory,
            force=options.drynpu_force,
            allow=(),
        )
        # An xdist worker records for the process that started it.
        self._collects = not (os.environ.get("PYTEST_XDIST_WORKER") and os.environ.get(SPOOL_VARIABLE))
        if self._collects:
            self._collection.start()

    def pytest_report_header(self) -> str:
        return f"drynpu: simulating {Settings.read()}"

    # The innermost wrapper: after xdist's workers have ended, and before the terminal's summary.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        if not self._collects:
            return
        self._collects, self._report = False, self._collection.finish()
        session.exitstatus = session.exitstatus or int(self._report.kept_going)
        command = ["pytest", *session.config.invocation_params.args]
        try:
            self._collection.write(self._report, list(map(str, command)), int(session.exitstatus), str(Settings.read()))
        except DrynpuError as error:
            self._problem = f"drynpu: error: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._report:
            return
        if self._report.findings:
            terminalreporter.section("drynpu findings")
        for line in filter(None, [*self._collection.lines(self._report, by_test=True), self._problem]):
            terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        if self._collects:  # no session ran, as with --help
            self._collection.finish()
