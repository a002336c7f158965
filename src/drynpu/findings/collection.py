"""A launcher's side of the findings: set up before the job, and report after it, even if the launcher dies."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from drynpu.findings import baseline, spool
from drynpu.findings.merge import merge
from drynpu.findings.policy import Policy
from drynpu.findings.report import RecordingUsed, Report
from drynpu.findings.reporting import Reporting
from drynpu.settings import Settings
from drynpu.sizing import Sizing

# A shell waits, out of the way of the job's signals and its list of children. Only if the pipe closes with no word
# from the launcher does it start a Python.
_WATCHER = 'exec 3<&0 4<&1 >/dev/null; { read word <&3 || exec "$0" -c "$1" "$2" <&4; } &'
_AFTERMATH = "import pickle, sys; sys.path[0] = sys.argv[1]; pickle.load(sys.stdin.buffer).report_a_crash()"


class Collection:
    """Of the processes that start from now on, with the settings and the policy of this environment."""

    def __init__(self, reporting: Reporting, recording: RecordingUsed | None = None) -> None:
        self.reporting, self._recording = reporting, recording
        self._machine, self._keep_going = str(Settings.read()), Policy.read().keep_going
        self._sizing = Sizing.read()
        outer = spool.find()
        self.outer = outer if outer and os.access(outer / spool.MARKER, os.W_OK) else None
        self.folder = spool.create(self.outer)
        self._to_watcher: int | None = None
        if self.outer and not reporting.baseline:
            reporting.baseline = baseline.left_in(self.outer)
        if reporting.baseline:
            reporting.baseline.leave_in(self.folder)

    def watch(self) -> None:
        """Leaves a process behind that reports if this one is killed or crashes."""
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as state:
            pickle.dump(self, state)
            state.seek(0)
            from_us, self._to_watcher = os.pipe()
            os.register_at_fork(after_in_child=self._drop_watcher)
            command = ["/bin/sh", "-c", _WATCHER, sys.executable, _AFTERMATH, str(Path(__file__).parents[2])]
            try:
                subprocess.run(command, stdin=from_us, stdout=state, start_new_session=True, check=False)
            finally:
                os.close(from_us)

    def _drop_watcher(self) -> None:
        if self._to_watcher is not None:
            os.close(self._to_watcher)
            self._to_watcher = None

    def finish(self, exit_status: int, incomplete: str | None = None) -> tuple[Report, list[str]]:
        """The report, and what went wrong in writing it."""
        report = Report(exit_status=exit_status, machine=self._machine, incomplete=incomplete)
        report.recording = self._recording
        report.shapes_only, report.as_rank = self._sizing.shapes_only, self._sizing.as_rank
        lost = merge(self.folder, report, self._keep_going)
        report.exit_status = report.exit_status or int(lost)
        self.reporting.judge(report)
        problems = self.reporting.write(report)
        self.close()
        return report, problems

    def close(self) -> None:
        if self._to_watcher is not None:
            with contextlib.suppress(OSError):
                os.write(self._to_watcher, b"\n")
            self._drop_watcher()
        if not self.outer:
            shutil.rmtree(self.folder, ignore_errors=True)
        spool.announce(self.outer)

    def report_a_crash(self) -> None:
        report, problems = self.finish(1, "the run crashed or was killed")
        with contextlib.suppress(OSError):  # nobody is reading any more
            print("", *self.reporting.lines(report, by_test=True), *problems, sep="\n", file=sys.stderr)
