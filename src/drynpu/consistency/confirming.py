"""Holds the audit against runs of the tests that it found."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from drynpu.consistency.audit.coverage import Coverage, Evidence, Suite
from drynpu.consistency.checker import upstream_job
from drynpu.consistency.results import Result
from drynpu.consistency.running import Job, Outcome, run_jobs
from drynpu.consistency.workers import Worker
from drynpu.progress import progress_bar


def trace(results: list[Result], suite: Suite, worker: Worker, limit: int, timeout: float) -> None:
    """Runs the strongest candidates on the CPU. One that calls the API is direct if it notices a fault in it."""
    wanted: dict[Job, list[str]] = defaultdict(list)
    for result in results:
        assert result.coverage
        for listed in (result.coverage.evidence, result.coverage.candidates):
            for evidence in [one for one in listed if one.test and one.how != "table"][:limit]:
                wanted[upstream_job(suite, evidence)].append(result.name)
    by_file = defaultdict(list)
    for job, names in wanted.items():
        by_file[job.file].append(replace(job, trace=tuple(names)))
    outcomes: dict[Job, list[Outcome]] = defaultdict(list)
    with progress_bar("Tracing") as show:
        worker.heartbeat = show.beat
        for done, jobs in enumerate(by_file.values()):
            show(done, len(by_file))
            for outcome in run_jobs(worker, jobs, timeout).outcomes:
                outcomes[replace(outcome.job, trace=())].append(outcome)
    for result in results:
        assert result.coverage
        listed = result.coverage.evidence + result.coverage.candidates
        judged = [_traced(one, result.name, outcomes[upstream_job(suite, one)]) for one in listed]
        judged.sort(key=lambda evidence: (not evidence.direct, evidence.traced not in ("confirmed", "asserted")))
        result.coverage = Coverage([e for e in judged if e.certain], [e for e in judged if not e.certain])


def _traced(evidence: Evidence, api: str, outcomes: list[Outcome]) -> Evidence:
    ran = [outcome for outcome in outcomes if api in outcome.job.trace]
    passed = [outcome for outcome in ran if outcome.status == "passed"]
    noticed = {outcome.noticed.get(api) for outcome in passed}
    if "assertion" in noticed and not evidence.direct:
        return replace(evidence, traced="asserted", certain=True, direct=True, how="fault")
    if noticed == {"not at all"} and evidence.direct:
        return replace(evidence, traced="not asserted", certain=True, direct=False, how="use", assertion_at=None)
    if noticed - {None} or any(outcome.reached.get(api) for outcome in ran):
        return replace(evidence, traced="confirmed", certain=True)
    if not passed:
        return replace(evidence, traced="not run")
    if api not in passed[0].reached:
        return replace(evidence, traced="not observable")
    return replace(evidence, traced="not reached", certain=False)
