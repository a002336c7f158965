"""Runs tests case by case, telling the parent before each, so that it knows which one crashed or hung."""

from __future__ import annotations

import contextlib
import unittest
from functools import partial
from typing import Any

import torch

from drynpu.consistency.worker import errors
from drynpu.consistency.worker.faults import faults_of, planted
from drynpu.consistency.worker.forking import Emit, can_fork, forked
from drynpu.consistency.worker.loading import Case, cases_of_test
from drynpu.consistency.worker.operators import cases_of_operator, sample_sources
from drynpu.consistency.worker.subject import Subject
from drynpu.consistency.worker.tracing import Tracer
from drynpu.consistency.worker.watching import Watch

_MAX_WATCHED_VARIANTS = 2


def run_jobs(task: dict[str, Any], emit: Emit) -> None:
    for job in task["jobs"]:
        tell = partial(emit, job=job["id"])
        # Importing a large test file is slow, and is no test's fault.
        tell("start", case=None, seconds=max(3 * task["timeout"], 60))
        try:
            cases = _cases(job, task, tell)
        except BaseException as error:  # a test file may call sys.exit as it is imported
            status = "skipped" if isinstance(error, unittest.SkipTest) else "unloadable"
            tell("result", case=None, status=status, message=errors.message_of(error))
            cases = {}
        for name, case in cases.items():
            if name not in job["done"]:
                tell("start", case=name, seconds=task["timeout"])
                tell("result", case=name, **_outcome(name, case, job, task, tell))
        tell("finished")


def _cases(job: dict[str, Any], task: dict[str, Any], tell: Emit) -> dict[str, Case]:
    if job["kind"] == "opinfo":
        cases = cases_of_operator(job, task["device"])
        tell("samples", sources=sample_sources(job["test"]))
        return cases
    if not job["watched"]:
        return cases_of_test(job, task["device"])
    if not Subject(task["api"]).can_be_watched:
        return {}
    # The CPU's variant, on both sides, so that the calls get the same arguments.
    return dict(list(cases_of_test(job, "cpu", in_one_process=True).items())[:_MAX_WATCHED_VARIANTS])


def _outcome(name: str, case: Case, job: dict[str, Any], task: dict[str, Any], tell: Emit) -> dict[str, Any]:
    device = task["device"]
    if job["trace"]:
        with Tracer(job["trace"]) as tracer:
            outcome = {**_attempt(case, job), "reached": tracer.reached}
        apis = [api for api in job["trace"] if outcome["status"] == "passed" and tracer.reached.get(api, True)]
        return {**outcome, "noticed": {api: _noticed(api, case, job, task, tell) for api in apis}}
    if job["watched"]:
        if task.get("rehearse"):  # which moves the counters behind ids and names
            _attempt(case, job)
        watch = Watch(Subject(task["api"]), task, tell, name)
        error = watch.run(case)
        status = "skipped" if isinstance(error, unittest.SkipTest) else "failed" if error else "passed"
        return {"status": status, "calls": watch.seen, "message": errors.message_of(error) if error else ""}
    outcome = _attempt(case, job)
    if device == "cpu":
        return outcome
    if job["kind"] == "upstream" and outcome["status"] == "passed" and not outcome["touched"]:
        # It was written without a thought for devices. If it makes tensors, they can be made on the npu.
        case = partial(_by_default_on, device, case)
        if (moved := _attempt(case, job))["touched"]:
            outcome = {**moved, "moved": True}
    if outcome["status"] == "failed":
        tell("failing", case=name, **outcome)
        outcome |= _blame(name, case, job, task, tell)
    return outcome


def _noticed(api: str, case: Case, job: dict[str, Any], task: dict[str, Any], tell: Emit) -> str | None:
    """How a test fails when its own calls of the API go wrong: by an assertion, by an error, or not at all.

    None if it was not seen to make any.
    """
    subject = Subject(api)

    def attempt(fault: str, emit: Emit) -> None:
        with planted(subject, fault, "cpu", job["suite"]) as calls:
            outcome = _attempt(case, job)
        emit("attempted", **outcome, calls=calls.count)

    found = ""
    for fault in faults_of(subject)[1:] if subject.can_be_watched else ():
        tell("alive", seconds=2 * task["timeout"])
        outcome, *_ = forked(partial(attempt, fault), task["timeout"])
        if not outcome.get("calls"):
            break
        if outcome.get("wrong_value"):
            return "assertion"
        found = "error" if outcome["status"] == "failed" else found or "not at all"
    return found or None


def _by_default_on(device: str, case: Case) -> None:
    with torch.device(device):
        case()


def _blame(name: str, case: Case, job: dict[str, Any], task: dict[str, Any], tell: Emit) -> dict[str, Any]:
    """Runs a failed test again, to learn whether it repeats, and what the API's own calls did in it."""
    subject = Subject(task["api"])
    if job["kind"] == "opinfo" or not subject.can_be_watched:
        return {"repeats": _attempt(case, job)["status"] == "failed"}
    watch = Watch(subject, task, tell, name, is_native=True)
    error = watch.run(case)
    return {"repeats": error is not None, "calls": watch.seen, "in_api": error is not None and error is watch.raised}


def _allocations() -> int:
    """Counting allocations sees the device's use without changing it, as a dispatch mode would."""
    if can_fork():
        return 0
    module = torch.get_device_module("npu")
    return sum(module.memory_stats(card).get("allocation.all.allocated", 0) for card in range(module.device_count()))


def _attempt(case: Case, job: dict[str, Any]) -> dict[str, Any]:
    before = after = _allocations()
    outcome: dict[str, Any] = {"status": "passed"}
    try:
        remark = case()
        outcome["message"] = remark if job["kind"] == "opinfo" else ""
    except unittest.SkipTest as reason:
        outcome = {"status": "skipped", "message": errors.message_of(reason).partition(": ")[2]}
    except BaseException as error:
        line, source = errors.place_in(error, job["file"])
        is_wrong_value = isinstance(error, AssertionError) and not errors.is_torchs_own(error)
        outcome = {"status": "failed", "message": errors.message_of(error), "wrong_value": is_wrong_value}
        outcome["place"] = f"line {line}: {source}" if line else ""
    with contextlib.suppress(Exception):  # a card may be left unusable
        after = _allocations()
    return {**outcome, "touched": after != before}
