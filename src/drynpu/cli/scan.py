"""`drynpu scan`: read source for what is left to port."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import click

from drynpu.cli.options import as_click
from drynpu.errors import BAD_INPUT, DrynpuError
from drynpu.findings.policy import Policy
from drynpu.findings.reporting import Reporting
from drynpu.findings.text import last_lines
from drynpu.options import OPTIONS, given_for

_FORMATS = ("text", "json", "github")
_OPTIONS = [
    option._replace(metavar="|".join(_FORMATS)) if option.name == "format" else option
    for option in OPTIONS
    if option.name in ("allow", "fail_on", "baseline", "report", "format")
]


@click.command(params=list(map(as_click, _OPTIONS)))
@click.option("--transfer", is_flag=True, help="List only what transfer_to_npu leaves.")
@click.argument("paths", nargs=-1, metavar="PATH...")
def scan(paths: tuple[str, ...], transfer: bool, **values: Any) -> None:
    """Find what is written for CUDA alone, in Python files and folders.

    The source is read, not run. The exit status is 0 unless --fail-on names a rule that is met.
    """
    from drynpu.scan import project

    if not paths:
        raise DrynpuError("nothing to scan. Give files or folders, as in: drynpu scan .")
    command = ["drynpu", "scan", *(["--transfer"] if transfer else []), *paths]
    reporting = Reporting(command, paths, paths, formats=_FORMATS, **given_for("reporting", values))
    report = project.scan(paths, transfer=transfer, allowed=Policy.read(values["allow"]).allowed)
    reporting.judge(report)
    problems = reporting.write(report)
    with contextlib.suppress(BrokenPipeError):
        click.echo("\n".join(reporting.lines(report)))
    for line in [*(last_lines(report) if reporting.format == "json" else ()), *problems]:
        click.echo(line, err=True)
    sys.exit(report.exit_status or (BAD_INPUT if problems else 0))
