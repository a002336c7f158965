"""A launcher's side of the findings: set up before the job, and report after it."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from drynpu.errors import DrynpuError
from drynpu.files import write_file
from drynpu.findings import text
from drynpu.findings.merge import Report, merge
from drynpu.findings.policy import SPOOL_VARIABLE
from drynpu.version import __version__

FORMATS = ("text", "github")
REPORT_VERSION = 1


class Collection:
    """Checks its arguments, so that a report cannot be lost after a long job."""

    def __init__(self, reports: Sequence[str], output_format: str | None) -> None:
        # Taken out, or a launcher inside the job would write to the same files.
        from_environment = filter(None, os.environ.pop("DRYNPU_REPORT", "").split(os.pathsep))
        self._paths = [_checked(name) for name in reports or from_environment]
        self._format = (output_format or os.environ.get("DRYNPU_FORMAT") or "text").strip().lower()
        if self._format not in FORMATS:
            raise DrynpuError(f"unknown format {self._format!r}. Choose {' or '.join(FORMATS)}.")

    def start(self) -> None:
        try:
            self._spool = Path(tempfile.mkdtemp(prefix="drynpu-findings-"))
        except OSError as error:
            raise DrynpuError(f"cannot create a temporary folder ({error}). Set TMPDIR.") from None
        os.environ[SPOOL_VARIABLE] = str(self._spool)

    def finish(self) -> Report:
        report = merge(self._spool)
        shutil.rmtree(self._spool, ignore_errors=True)
        os.environ.pop(SPOOL_VARIABLE, None)
        return report

    def lines(self, report: Report, by_test: bool = False) -> list[str]:
        return list(text.github_annotations(report) if self._format == "github" else text.summary(report, by_test))

    def write(self, report: Report, command: Sequence[str], exit_status: int, machine: str) -> None:
        run = {"command": list(command), "exit_status": exit_status, "machine": machine}
        for path in self._paths:
            content = _json(report, run) if path.suffix.lower() == ".json" else _html(report, run)
            # A file name that is not UTF-8 is shown with escapes.
            write_file(path, content.encode(errors="backslashreplace").decode())


def _json(report: Report, run: dict[str, Any]) -> str:
    facts = {"version": REPORT_VERSION, "drynpu": __version__, "simulated": True, **run, **dataclasses.asdict(report)}
    return json.dumps(facts, indent=1) + "\n"


def _html(report: Report, run: dict[str, Any]) -> str:
    from drynpu.findings import page  # jinja2 is slow to import

    return page.render(report, run)


def _checked(name: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise DrynpuError(f"cannot tell the format of the report {name!r}. End its name in .json or .html.")
    try:
        if path.is_dir():
            raise DrynpuError(f"cannot write the report {name!r}: it is a folder.")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise DrynpuError(f"cannot write the report {name!r}: {error.strerror}. Choose another folder.") from None
    return path
