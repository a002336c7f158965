"""A pytest plugin that appends each test's outcome to a file as soon as it is known, so that a crash loses nothing."""

import json
from pathlib import Path

import pytest

UNFINISHED = "the process ended during this test"


def read(path):
    """The last word on each test: `{id: (outcome, detail)}`."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {name: (outcome, detail) for name, outcome, detail in map(json.loads, lines)}


class Journal:
    def __init__(self, path, leave_out):
        self.path, self.leave_out, self.reports = path, leave_out, []

    def note(self, name, outcome, detail=""):
        with self.path.open("a") as file:
            print(json.dumps([name, outcome, detail.strip().partition("\n")[0][:300]]), file=file)

    def pytest_collection_modifyitems(self, items):
        known = read(self.path)
        items[:] = [item for item in items if known.get(item.nodeid, [None])[0] not in self.leave_out]

    def pytest_runtest_logstart(self, nodeid):
        self.reports = []
        self.note(nodeid, "failed", UNFINISHED)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        # A failed subtest fails its test. A skipped one does not skip it.
        whole = [report for report in self.reports if not hasattr(report, "context")]
        if failed := next((report for report in self.reports if report.failed), None):
            crash = getattr(failed.longrepr, "reprcrash", None)
            self.note(nodeid, "failed", crash.message if crash else failed.longreprtext)
        elif skipped := next((report for report in whole if report.skipped), None):
            reason = skipped.wasxfail if hasattr(skipped, "wasxfail") else skipped.longrepr[2]
            self.note(nodeid, "skipped", reason.removeprefix("Skipped: "))
        else:
            self.note(nodeid, "passed")


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, required=True, help="the file to append outcomes to")
    parser.addoption("--journal-retry", action="store_true", help="run the tests that it lists as failed again")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    leave_out = {"passed", "skipped"} if config.option.journal_retry else {"passed", "skipped", "failed"}
    config.pluginmanager.register(Journal(config.option.journal, leave_out))
