"""A report as plain data. Users' tools read these fields, so they may be added to and not changed."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from drynpu.consistency.audit.coverage import Coverage, Evidence, Suite
from drynpu.consistency.checking.files import Examination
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
        limits = {limit.name: limit.says for run in result.runs for limit in run.limits}
        data["limits"] = [{"name": name, "says": says} for name, says in limits.items()]
        if own := [_own_test(test, run) for run in result.runs for test in run.own_tests]:
            data["test_files"] = own
    if report.command == "verify":
        data |= {"actions": result.actions, "emitted": [str(path) for path in result.emitted]}
        test = result.emitted_test
        data["emitted_test"] = test and {"file": str(test.file), "skeleton": test.is_skeleton}
        if test and test.is_skeleton:
            data["skeleton_because"] = test.reason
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


def _basis(run: Run) -> Data:
    """What the verdict rests on, in numbers."""
    proofs, calls = run.proofs, [one for one in run.outcomes + run.set_aside if one.job.kind != "opinfo"]
    return {
        "takes_tensors": run.takes_tensors,
        "matched": sum(one.on_device if run.takes_tensors else one.matched for one in proofs),
        "from": list(dict.fromkeys(_source(one) for one in proofs)),
        "notices": sorted({fault for one in proofs for fault in one.notices}),
        "tests_watched": len(run.watched),
        "calls_recorded": sum(one.calls for one in calls if one.job.watched),
        "calls_invented": run.invention.tried,
        "none_works_because": run.invention.reason or None,
    }


def _source(outcome: Outcome) -> str:
    if outcome.job.kind == "invented":
        return "tables" if outcome.job.test.endswith("Info") else "invented"
    return {"opinfo": "tables", "example": "examples"}.get(outcome.job.kind, outcome.job.kind)


def _run(run: Run) -> Data:
    return {
        **{key: run.environment[key] for key in ("torch", "device", "simulated", "executable")},
        "available": run.available,
        **{status: run.count(status) for status in ("passed", "failed", "skipped")},
        "tests": [_outcome(outcome) for outcome in run.outcomes],
        "set_aside": [_outcome(outcome) for outcome in run.set_aside],
        "verdict": run.verdict,
        "basis": _basis(run),
    }


def _outcome(outcome: Outcome) -> Data:
    job = outcome.job
    elsewhere = {"opinfo": "OpInfo", "example": "examples"}.get(job.kind, job.test)
    return {
        "kind": "recorded" if job.watched else job.kind,
        "file": Path(job.file).relative_to(job.suite).as_posix() if job.file else elsewhere,
        "test": outcome.case or job.test,
        "status": outcome.status,
        "message": outcome.message,
        "touched_device": outcome.touched,
        "moved_to_device": outcome.moved,
        "on_cpu": outcome.on_cpu,
        "cause": outcome.cause or None,
        "place": outcome.place or None,
        "repeats": outcome.repeats if outcome.status == "failed" else None,
        "calls_matched": outcome.matched,
        "notices": outcome.notices,
        "source": outcome.source or None,
    }


def _own_test(test: Examination, run: Run) -> Data:
    return {
        "file": test.file,
        "torch": run.environment["torch"],
        **{status: sum(one.status == status for one in test.outcomes) for status in ("passed", "failed", "skipped")},
        "calls": test.calls,
        "calls_api": bool(test.calls),
        "on_device": test.is_on_device if test.takes_tensors or run.takes_tensors else None,
        "notices_fault": bool({"wrong", "nothing"} & {*test.notices}),
        "notices": test.notices,
    }
