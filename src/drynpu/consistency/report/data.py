"""A report as plain data. Users' tools read these fields, so they may be added to and not changed."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from drynpu.consistency.audit.coverage import Coverage, Evidence, Suite
from drynpu.consistency.report.phrases import restriction
from drynpu.consistency.results import Report, Result, Run
from drynpu.consistency.running import Outcome
from drynpu.consistency.support import Support
from drynpu.masking import Secrets

Data = dict[str, Any]
_MAX_EVIDENCE = 20
HOW_TO_GET_THE_SUITE = (
    "give --tests the test folder of a PyTorch checkout "
    "(git clone --depth 1 --branch v{version} https://github.com/pytorch/pytorch)"
)


def as_data(report: Report, version: str) -> Data:
    data: Data = {"drynpu": version, "command": report.command, "torch": report.torch}
    if suite := report.suite:
        data["suite"] = {
            "folder": str(suite.folder),
            "files": len(suite.index.files),
            "tests": suite.tests,
            "skipped_files": len(suite.skipped),
            "skipped": [{"file": file, "reason": reason} for file, reason in suite.skipped.items()],
        }
    elif report.command == "verify":
        data["coverage_note"] = HOW_TO_GET_THE_SUITE.format(version=report.torch.partition(",")[0])
    if report.docs:
        data["support_source"] = report.docs
        data["support_release"] = report.docs_release or None
    if report.environments:
        data["environments"] = report.environments
    data["results"] = [_result(result, report) for result in report.results]
    return dict(_masked(data, Secrets(sys.argv[1:])))


def _masked(value: Any, secrets: Secrets) -> Any:
    """Names, paths, a suite's source and its tests' errors are all quoted, and any may hold a secret."""
    if isinstance(value, dict):
        return {key: _masked(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    return secrets.mask(value) if isinstance(value, str) else value


def _result(result: Result, report: Report) -> Data:
    data: Data = {
        "api": result.api,
        "name": result.name,
        "status": result.status,
        "suggestions": result.suggestions,
        **{
            key: result.about[key]
            for key in ("kind", "signature", "description", "value", "private")
            if key in result.about
        },
    }
    if result.coverage and report.suite:
        data |= _coverage(result.coverage, report.suite)
    elif report.command == "verify":
        data |= {"coverage": "unknown", "evidence": []}
    if result.support:
        data |= _support(result.support)
    if result.runs is not None:
        data |= {
            "device_use": result.device_use,
            "runs": [_run(run) for run in result.runs],
            "bundled": [path.name for path in result.bundled],
            "tests_left_out": result.tests_left_out,
            "verdict": result.verdict,
        }
    if report.command == "verify":
        data |= {"actions": result.actions, "emitted": [str(path) for path in result.emitted]}
    return data


def _coverage(coverage: Coverage, suite: Suite) -> Data:
    def described(evidence: Evidence) -> Data:
        file, lines = evidence.assertion_at or (None, None)
        return {
            "file": evidence.file,
            "line": evidence.line,
            "test": evidence.test,
            "direct": evidence.direct,
            "how": evidence.how,
            "source": suite.text_at(evidence.file, (evidence.line, evidence.line)),
            "assertion": suite.text_at(file, lines) if file and lines else None,
            "assertion_file": file,
            "assertion_line": lines and lines[0],
            "via": list(evidence.via),
            **({"traced": evidence.traced} if evidence.traced else {}),
        }

    data = {
        "coverage": coverage.level,
        "evidence": [described(one) for one in (coverage.direct or coverage.evidence)[:_MAX_EVIDENCE]],
        "direct_tests": len(coverage.direct),
        "indirect_tests": len(coverage.evidence) - len(coverage.direct),
    }
    refuted = [described(one) for one in coverage.candidates if one.traced == "not reached"]
    return {**data, "refuted": refuted} if refuted else data


def _support(support: Support) -> Data:
    listing = support.listing
    return {
        "support": support.answer(),
        "chip": support.family,
        "support_by_chip": support.by_family,
        "dtypes": support.dtypes,
        "dtypes_by_chip": listing.dtypes if listing else {},
        "listed_as": listing and listing.api,
        "npu_name": (listing and listing.npu_name) or None,
        "page": listing and listing.page,
        "restricted": bool(support.restrictions),
        "restrictions": [
            {"kind": one.kind, "terms": list(one.terms), "says": one.text or restriction(one.kind, one.terms)}
            | ({"quoted": True} if one.text else {})
            for one in support.restrictions
        ],
    }


def _run(run: Run) -> Data:
    return {
        **{key: run.environment[key] for key in ("torch", "device", "simulated", "executable")},
        "available": run.available,
        **{status: run.count(status) for status in ("passed", "failed", "skipped")},
        "tests": [_outcome(outcome) for outcome in run.outcomes],
    }


def _outcome(outcome: Outcome) -> Data:
    job = outcome.job
    return {
        "kind": job.kind,
        "file": Path(job.file).relative_to(job.suite).as_posix() if job.file else "OpInfo",
        "test": outcome.case or job.test,
        "status": outcome.status,
        "message": outcome.message,
        "touched_device": outcome.touched,
        "moved_to_device": outcome.moved,
        "on_cpu": outcome.on_cpu,
    }
