"""A report for a terminal."""

from __future__ import annotations

from drynpu.consistency.report.data import Data
from drynpu.consistency.report.statements import Statements, one_line


def as_text(report: Data, language: str = "en") -> str:
    says = Statements(report, language)
    blocks = ["\n".join([one_line(result["api"]), *_rows(says, result)]) for result in report["results"]]
    notes = [*says.suite(), *says.source(), *([says.device()] if "environments" in report else [])]
    return "\n\n".join([*blocks, "\n".join(notes)]) + "\n"


def _rows(says: Statements, result: Data) -> list[str]:
    rows = {result["status"]: says.missing(result)}
    if result["status"] != "invalid":
        if "coverage" in result and says.report["command"] != "check":
            shown = 5 if says.report["command"] == "audit" else 2
            rows["coverage"] = says.coverage(result, shown) or ["unknown"]
        if "support" in result:
            rows["support"] = says.support(result)
    if "runs" in result and result["status"] == "found":
        runs = [f"torch {run['torch']} on the {run['device']}: {says.counts(run)}" for run in result["runs"]]
        rows["checks"] = runs + says.checks(result, with_passed=says.report["command"] == "check")
        rows["device"] = [says.say(f"use_{result['device_use']}")]
        rows["verdict"] = says.conclusion(result)
        rows["your test"] = says.own_tests(result)
        rows["test"] = [says.written(result)] if result.get("emitted") else []
    return [f"  {'' if n else label:10}{line}" for label, lines in rows.items() for n, line in enumerate(lines)]
