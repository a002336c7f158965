"""Says whose fault a failed test is. Only the API's own calls can convict it, so a test never does."""

from __future__ import annotations

import re

from drynpu.consistency.checking.bench import Bench
from drynpu.consistency.checking.convicting import Finding
from drynpu.consistency.checking.limits import is_about_placement
from drynpu.consistency.running import Outcome, run_jobs


def explain(bench: Bench, outcomes: list[Outcome], replays: list[Outcome]) -> None:
    """`replays` holds what the API's calls in each test showed."""
    troubled = [one for one in outcomes if one.status in ("failed", "unloadable")]
    jobs = [one.job for one in troubled if one.job.kind != "opinfo"]
    baseline = run_jobs(bench.cpu, jobs, bench.timeout, **bench.task).outcomes
    for outcome in troubled:
        on_cpu = [one.status for one in baseline if one.job == outcome.job and outcome.case in (one.case, None)]
        if outcome.job.kind == "opinfo" and outcome.case:
            outcome.on_cpu = "passed"  # the CPU's result is what it was compared with
        elif outcome.case:
            outcome.on_cpu = on_cpu[0] if on_cpu else "skipped"
        elif "passed" in on_cpu:
            outcome.status, outcome.on_cpu = "failed", "passed"
        else:
            outcome.status, outcome.message = "skipped", f"it could not be loaded: {outcome.message}"
            continue
        own = [one for one in replays if (one.job.file, one.case) == (outcome.job.file, outcome.case)]
        outcome.cause = _cause(bench, outcome, own)
    for outcome in outcomes:
        if outcome.job.kind == "bundled" and outcome.status == "passed":
            # Each is known to pass on the CPU, and to fail when its API does nothing.
            outcome.matched, outcome.on_device, outcome.notices = 1, outcome.touched, ["nothing"]
        if outcome.job.kind == "opinfo" and outcome.status == "passed":
            outcome.takes_tensors = outcome.touched
            outcome.calls = outcome.matched = outcome.on_device = int(outcome.touched and not outcome.message)


def _cause(bench: Bench, outcome: Outcome, replays: list[Outcome]) -> str:
    limits, is_opinfo = bench.judge.limits, outcome.job.kind == "opinfo"
    if any(one.cause == "api" for one in replays):
        return "api"
    if not outcome.wrong_value:
        dtypes = {*re.findall(r"\[(\w+)\]$", outcome.case or "")}
        is_the_apis = outcome.in_api or is_opinfo
        if (limit := limits.behind(outcome.message, dtypes)) and (is_the_apis or limit.is_a_rule):
            bench.enter(Finding("set aside", limit=limit if is_the_apis else None), outcome)
            outcome.status = "skipped"
            outcome.message = (
                f"it meets a limit of the card{' elsewhere' * (not is_the_apis)}: {limit.says} [{limit.name}]"
            )
            return "limit"
        if excuse := limits.excuse(outcome.message):
            outcome.status, outcome.message = "skipped", f"{excuse}: {outcome.message}"
            return ""
    if outcome.on_cpu == "failed" or not outcome.repeats:
        return "another"
    if is_opinfo and outcome.has_died:  # once, and perhaps in the CPU's half or on a busy machine
        return "unknown"
    if is_opinfo:  # its samples are calls of the API itself
        return "another" if not outcome.wrong_value and is_about_placement(outcome.message) else "api"
    if outcome.moved and not outcome.wrong_value and (not outcome.in_api or is_about_placement(outcome.message)):
        outcome.status = "skipped"
        outcome.message = f"passes on the CPU, but needs adapting to the npu: {outcome.message}"
        return ""
    if outcome.wrong_value and outcome.calls:
        # The test saw something. It is not the API's doing only if each of the API's calls was seen to be right.
        is_cleared = any(one.on_device == one.calls == outcome.calls for one in replays)
        return "another" if is_cleared else "unknown"
    return "unknown" if outcome.in_api or outcome.has_died else "another"
