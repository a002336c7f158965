"""Runs jobs to the end, whatever one of them does to its process, and asks the CPU about each failure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field

from drynpu.consistency.environments import Environment


@dataclass(frozen=True)
class Job:
    kind: str  # bundled, upstream or opinfo
    test: str  # its name in the source; for OpInfo, the API
    file: str = ""
    suite: str = ""
    dtypes: tuple[str, ...] = ()
    trace: tuple[str, ...] = ()  # APIs to watch for


@dataclass
class Outcome:
    job: Job
    case: str | None  # None if the job did not get as far as its cases
    status: str  # passed, failed or skipped
    message: str = ""
    touched: bool = False
    moved: bool = False  # it ran with the npu as its default device
    reached: dict[str, bool] = field(default_factory=dict)
    on_cpu: str | None = None  # asked only of a failure


Outcomes = dict[Job, list[Outcome]]


def run_jobs(
    environment: Environment,
    jobs: list[Job],
    timeout: float,
    advance: Callable[[], None] = lambda: None,
    only: dict[Job, list[str]] | None = None,
) -> Outcomes:
    outcomes: Outcomes = {job: [] for job in jobs}
    # A user's test file gets a process of its own: many change torch's settings as they are imported.
    groups = defaultdict(list)
    for job in outcomes:
        groups[job.file if job.kind == "upstream" else ""].append(job)
    for pending in groups.values():
        while pending:
            _run_until_a_crash(environment, pending, outcomes, timeout, advance, only or {})
    return outcomes


def _run_until_a_crash(
    environment: Environment,
    pending: list[Job],
    outcomes: Outcomes,
    timeout: float,
    advance: Callable[[], None],
    only: dict[Job, list[str]],
) -> None:
    jobs = list(pending)
    request = [
        {**asdict(job), "id": number, "done": [one.case for one in outcomes[job]], "only": only.get(job, [])}
        for number, job in enumerate(jobs)
    ]
    running = None
    with closing(environment.events({"jobs": request}, timeout)) as events:
        for event in events:
            kind = event.pop("event")
            job = jobs[event.pop("job")] if "job" in event else pending[0] if pending else jobs[-1]
            if kind == "start":
                running = event["case"]
            elif kind == "result":
                outcomes[job].append(Outcome(job, **event))
                running = None
            elif kind == "died" and pending:
                outcomes[job].append(Outcome(job, running, "failed" if running else "unloadable", event["message"]))
            if kind == "finished" or (kind == "died" and pending and running is None):
                pending.remove(job)
                advance()


def check(environment: Environment, jobs: list[Job], timeout: float, advance: Callable[[], None]) -> Outcomes:
    """Runs the jobs on the device, and then on the CPU whatever did not work."""
    outcomes = run_jobs(environment, jobs, timeout, advance)
    troubled = [one for listed in outcomes.values() for one in listed if one.status in ("failed", "unloadable")]
    cases: dict[Job, list[str]] = defaultdict(list)
    for outcome in troubled:
        if outcome.job.kind != "opinfo":
            cases[outcome.job] += filter(None, [outcome.case])
    baseline = run_jobs(environment.without_device, list(cases), timeout, only=cases)
    for outcome in troubled:
        on_cpu = [one.status for one in baseline.get(outcome.job, []) if outcome.case in (one.case, None)]
        if outcome.job.kind == "opinfo" and outcome.case:
            outcome.on_cpu = "passed"  # the CPU's result is what it was compared with
        elif outcome.case:
            outcome.on_cpu = on_cpu[0] if on_cpu else "skipped"
        elif "passed" in on_cpu:
            outcome.status, outcome.on_cpu = "failed", "passed"
        else:
            outcome.status, outcome.message = "skipped", f"it could not be loaded: {outcome.message}"
    return outcomes
