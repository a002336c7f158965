import json
import sys
import textwrap
from pathlib import Path

import pytest

from helpers import DRYNPU, run

# Findings as the device records them, with no torch to wait for.
STAND_IN = """
from drynpu.ascend.rules import RULES
from drynpu.findings import record
record.join_the_run()
def note(): record.add(RULES['host-fallback'], '', lambda: 'on the host')
def refuse(): record.add(RULES['float64-kernel'], '', lambda: 'refused') or 1 / 0
"""
PRELUDE = f"_ = {{'__name__': 'drynpu'}}; exec({STAND_IN!r}, _); note, refuse, record, RULES = map(_.get, "
PRELUDE += "['note', 'refuse', 'record', 'RULES'])\n"


class Project:
    """The working folder. A program's own lines start at 2."""

    def write(self, name, program):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(PRELUDE + textwrap.dedent(program).lstrip("\n"))

    def run(self, program, *flags, **options):
        self.write("job.py", program)
        return run(*DRYNPU, "run", "--report", "report.json", *flags, "job.py", **options)

    def pytest(self, *flags, env=None, **options):
        command = [sys.executable, "-m", "pytest", "-p", "drynpu.pytest_plugin", "-q", "--drynpu", *flags]
        return run(*command, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, **(env or {})}, **options)

    def report(self, name="report.json"):
        return json.loads(Path(name).read_text())

    def found(self, *fields, name="report.json"):
        return [tuple(finding[field] for field in fields) for finding in self.report(name)["findings"]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project()
