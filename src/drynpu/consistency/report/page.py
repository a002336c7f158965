"""A report as one HTML page, whose table can be sorted and filtered. It loads nothing."""

from __future__ import annotations

from pathlib import Path

import jinja2

from drynpu.consistency.report.data import Data
from drynpu.consistency.report.statements import Statements

_FILTERS = ("status", "coverage", "support", "device_use", "verdict", "actions")


def as_html(report: Data, language: str = "en") -> str:
    says, first = Statements(report, language), report["results"][0]
    columns = [key for key in _FILTERS if key in first]
    if all(result["status"] == "found" for result in report["results"]):
        columns.remove("status")

    def values(result: Data, key: str) -> list[str]:
        return list(result[key]) if key == "actions" else [result[key]]

    def details(result: Data) -> list[str]:
        lines = says.missing(result) or (says.description(result) if "kind" in result else [])
        lines += says.coverage(result) if "coverage" in result else []
        lines += says.support(result) if "support" in result else []
        if result.get("runs") and result["status"] == "found":
            lines += says.checks(result) + says.basis(result) + says.own_tests(result)
        return lines

    choices = {key: sorted({value for result in report["results"] for value in values(result, key)}) for key in columns}
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = templates.get_template("page.html")
    return page.render(report=report, says=says, choices=choices, values=values, details=details) + "\n"
