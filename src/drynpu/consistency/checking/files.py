"""Runs a test file on the npu, and learns whether it calls the API there and notices a planted fault."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from drynpu.consistency.checking.bench import Bench
from drynpu.consistency.running import Job, Outcome
from drynpu.consistency.workers import Worker

FAULTS = ["raises", "wrong", "nothing"]
_MAX_WATCHED = 8


@dataclass
class Examination:
    file: str
    outcomes: list[Outcome] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    failed_lines: list[int] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        statuses = {one.status for one in self.outcomes}
        return "passed" in statuses and "failed" not in statuses

    @property
    def calls(self) -> int:
        return sum(one.calls for one in self.outcomes)

    @property
    def takes_tensors(self) -> bool:
        return any(one.takes_tensors for one in self.outcomes)

    @property
    def is_on_device(self) -> bool:
        return any(one.touched for one in self.outcomes)

    @property
    def jobs(self) -> list[Job]:
        """Its tests that call the API, whose calls can then be compared with the CPU's."""
        return [one.job for one in self.outcomes if one.calls][:_MAX_WATCHED]


def examine(bench: Bench, file: Path) -> Examination:
    return run_file(bench.npu, file.absolute(), bench.timeout, faults=FAULTS, **bench.task)


def run_file(worker: Worker, file: Path, timeout: float, **task: object) -> Examination:
    found = Examination(str(file))
    running = None
    for event in worker.ask("file", timeout, file=str(file), **task):  # type: ignore[arg-type]
        kind, fault = event["event"], event.get("fault")
        has_failed = kind in ("ended", "died") or event.get("status") == "failed"
        if kind == "start":
            running = event["case"]
        elif fault:
            found.notices += [fault] * bool(has_failed and running)
        else:
            job = Job("own", running or file.name, str(file), str(file.parent))
            outcome = Outcome(job, running, "failed" if has_failed else event["status"], event["message"])
            outcome.calls, outcome.takes_tensors = event.get("calls", 0), bool(event.get("with_tensors"))
            outcome.touched, outcome.cause = bool(event.get("on_device")), "own" if has_failed else ""
            found.outcomes.append(outcome)
            found.failed_lines += [event.get("line", 0)] * has_failed
    return found
