"""Compares the calls that tests and examples made of the API."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from drynpu.consistency.checking.bench import Bench
from drynpu.consistency.checking.comparing import Trace, compare, is_random, tensor_devices
from drynpu.consistency.checking.convicting import Retrial
from drynpu.consistency.running import Job, Outcome, Ran, run_jobs
from drynpu.consistency.workers import Event, both

_MAX_RECORDED = 30


def _pairs(cpu: Event | None, npu: Event, tolerance: float) -> Iterator[tuple[str, Trace, Trace]]:
    """What to hold a call against: the other process's, if it had the same arguments, or else its own copy."""
    mine, theirs = cpu["traces"] if cpu else {}, npu["traces"]

    def is_alike(one: Trace | None, other: Trace) -> bool:
        starts = [{"snapshots": trace["snapshots"][:1], "raised": None} for trace in (one or other, other)]
        return bool(one) and not compare(starts[0], starts[1], tolerance).unlike_inputs

    if "moved" in theirs or "mixed" in theirs:
        has_worked = [theirs[name] for name in ("moved", "mixed") if name in theirs and not theirs[name]["raised"]]
        actual = (has_worked or [theirs.get("mixed") or theirs["moved"]])[0]
        if "npu" not in tensor_devices(actual, 1):
            actual = theirs.get("moved", actual)
        if expected := mine["copied"] if is_alike(mine.get("copied"), actual) else theirs.get("copied"):
            yield "moved", expected, actual
    if is_alike(mine.get("as called"), theirs["as called"]):
        yield "as called", mine["as called"], theirs["as called"]


class Replays:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._again: dict[Job, list[tuple[Ran, Ran]]] = {}
        self._rehearsed: dict[Job, Ran] = {}
        self.has_convicted = False

    def outcomes(self, on_cpu: Ran, on_npu: Ran) -> list[Outcome]:
        """One for each test or example that called the API."""
        found = []
        for (job, case), calls in on_npu.calls.items():
            outcome = Outcome(replace(job, watched=True), case, "skipped", "its calls had other arguments on the CPU")
            others = {call["number"]: call for call in on_cpu.calls.get((job, case), [])}
            for call in calls:
                if outcome.status != "failed":
                    self._compare(job, others.get(call["number"]), call, outcome)
            found.append(outcome)
        return found

    def _compare(self, job: Job, cpu: Event | None, npu: Event, outcome: Outcome) -> None:
        judge, has_matched, is_on_device = self._bench.judge, False, False
        outcome.calls += 1
        for name, expected, actual in _pairs(cpu, npu, judge.tolerance):
            outcome.takes_tensors |= bool(tensor_devices(expected, 1)) and not expected["raised"]
            outcome.touched |= "npu" in tensor_devices(actual)
            finding = judge.decide(expected, actual, partial(self._retry, job, npu, name), set())
            self._bench.enter(finding, outcome)
            if finding.status == "differs":
                self.has_convicted = True
                outcome.message = f"in call {npu['number']}, {outcome.message}"
                return
            if finding.status == "raises alike" and outcome.status == "skipped":
                outcome.message = f"it raises on both: {expected['raised']['message']}"
            elif finding.status == "matches" and "spoiled" in actual and not is_random(expected, actual):
                spoiled = {**actual, "snapshots": [actual["snapshots"][0], {"facts": actual["spoiled"]}]}
                if compare(expected, spoiled, judge.tolerance, finding.ignored).differences:
                    has_matched = True
                    is_on_device |= "npu" in tensor_devices(actual, 1)
                elif outcome.status == "skipped":
                    outcome.message = "it matches, but so would a wrong result"
            elif finding.status == "matches" and outcome.status == "skipped":
                outcome.message = "what its result will do cannot be seen from outside"
        if has_matched:
            outcome.status, outcome.message, outcome.cause, outcome.notices = "passed", "", "", ["wrong"]
            outcome.matched += 1
            outcome.on_device += is_on_device

    def _retry(self, job: Job, call: Event, name: str) -> Retrial | None:
        if self.has_convicted:
            return None
        if job not in self._again:
            bench = self._bench
            run = partial(run_jobs, jobs=[job], timeout=bench.timeout, **bench.task)
            cpu, npu = bench.spare
            self._again[job] = [
                both(partial(run, cpu, variation=n) if job.watched else Ran, partial(run, npu, variation=n))
                for n in (1, 2)
            ]
            self._rehearsed[job] = run(worker=cpu, rehearse=True) if job.watched else Ran()

        def same_call(ran: Ran) -> Event | None:
            return next(
                (one for one in ran.calls.get((job, call["case"]), []) if one["number"] == call["number"]), None
            )

        retrial = Retrial([])
        if rehearsed := same_call(self._rehearsed[job]):
            retrial.rehearsed = rehearsed["traces"].get("as called" if name == "as called" else "copied")
        for ran in self._again[job]:
            cpu_call, npu_call = map(same_call, ran)
            pairs = _pairs(cpu_call, npu_call, self._bench.judge.tolerance) if npu_call else iter(())
            if not (same := [(expected, actual) for one, expected, actual in pairs if one == name]) or not npu_call:
                return None
            retrial.pairs += same
            retrial.controls += filter(None, [npu_call["traces"].get("control")])
        return retrial


def arguments_of(ran: Ran) -> list[dict[str, Any]]:
    """As source, for the calls that have some. Those that are whole and short come first."""
    found = {}
    for (job, case), calls in ran.calls.items():
        for sources in (call["sources"] for call in calls):
            found[str(sources)] = {**sources, "origin": case if job.kind == "example" else f"a call in {case}"}
    return sorted(found.values(), key=lambda one: (str(one).count("None,"), len(str(one))))[:_MAX_RECORDED]
