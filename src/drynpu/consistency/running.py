"""Runs tests to the end, whatever one of them does to its process."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from drynpu.consistency.workers import Event, Worker


@dataclass(frozen=True)
class Job:
    kind: str  # bundled, upstream, own or opinfo; and for what is no test, example or invented
    test: str  # its name in the source; for OpInfo, the API
    file: str = ""
    suite: str = ""
    dtypes: tuple[str, ...] = ()
    trace: tuple[str, ...] = ()  # APIs to look out for
    watched: bool = False  # it is run for the API's calls, and not for its own outcome


@dataclass
class Outcome:
    job: Job
    case: str | None  # None if the job did not get as far as its cases
    status: str  # passed, failed or skipped
    message: str = ""
    touched: bool = False
    moved: bool = False  # it ran with the npu as its default device
    reached: dict[str, bool] = field(default_factory=dict)
    noticed: dict[str, str | None] = field(default_factory=dict)  # how it fails when each of those is broken
    # Of a failure
    on_cpu: str | None = None
    place: str = ""
    wrong_value: bool = False  # an assertion failed, as opposed to an error on the way
    repeats: bool = True
    in_api: bool = False  # the error came out of the API
    has_died: bool = False  # it crashed or hung
    cause: str = ""  # the API, another, a limit or unknown
    # Of the API's calls in it
    calls: int = 0
    matched: int = 0
    takes_tensors: bool = False
    on_device: int = 0  # of those that matched
    notices: list[str] = field(default_factory=list)  # the planted faults
    source: str = ""


@dataclass
class Ran:
    outcomes: list[Outcome] = field(default_factory=list)
    calls: dict[tuple[Job, str], list[Event]] = field(default_factory=lambda: defaultdict(list))  # by job and case
    samples: list[dict[str, Any]] = field(default_factory=list)  # OpInfo's arguments, as source


def run_jobs(worker: Worker, jobs: list[Job], timeout: float, **task: Any) -> Ran:
    ran = Ran()
    # A test file gets a process of its own: many change torch's settings as they are imported.
    groups = defaultdict(list)
    for job in dict.fromkeys(jobs):
        groups[job.file, job.kind == "example"].append(job)
    for (_, are_examples), pending in groups.items():
        if are_examples:
            _run_examples(worker, pending[0], ran, timeout, task)
        while pending and not are_examples:
            _run_until_a_crash(worker, pending, ran, timeout, task)
    return ran


def _run_examples(worker: Worker, job: Job, ran: Ran, timeout: float, task: dict[str, Any]) -> None:
    for event in worker.ask("examples", timeout, program=job.test, **task):
        if event["event"] == "call":
            ran.calls[job, event["case"]].append(event)
        elif event["event"] == "result":
            ran.outcomes.append(Outcome(job, event["case"], "passed", calls=event["calls"]))


def _run_until_a_crash(worker: Worker, pending: list[Job], ran: Ran, timeout: float, task: dict[str, Any]) -> None:
    jobs = list(pending)
    request = [
        {**asdict(job), "id": number, "done": [one.case for one in ran.outcomes if one.job == job]}
        for number, job in enumerate(jobs)
    ]
    running, failing = None, None
    for event in worker.ask("tests", timeout, jobs=request, timeout=timeout, **task):
        kind = event.pop("event")
        job = jobs[event.pop("job")] if "job" in event else pending[0] if pending else jobs[-1]
        if kind == "start":
            running, failing = event["case"], None
        elif kind == "call":
            ran.calls[job, event["case"]].append(event)
        elif kind == "samples":
            ran.samples = event["sources"]
        elif kind == "failing":
            failing = Outcome(job, **event)
        elif kind == "result":
            ran.outcomes.append(Outcome(job, **event))
            running = None
        elif kind == "died" and pending:
            ran.outcomes.append(
                failing or Outcome(job, running, "failed" if running else "unloadable", event["message"], has_died=True)
            )
        if kind == "finished" or (kind == "died" and pending and running is None):
            pending.remove(job)
