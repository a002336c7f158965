"""Checks each API in one environment, by every means there is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from drynpu.ascend.support import bundled_table
from drynpu.consistency.audit.coverage import Evidence, Suite
from drynpu.consistency.audit.library import Library
from drynpu.consistency.bundled import BundledChecks
from drynpu.consistency.checking import files, tests
from drynpu.consistency.checking.bench import Bench
from drynpu.consistency.checking.convicting import Judge
from drynpu.consistency.checking.invented import check_invented
from drynpu.consistency.checking.limits import Limits
from drynpu.consistency.checking.recorded import Replays, arguments_of
from drynpu.consistency.results import Result, Run
from drynpu.consistency.running import Job, run_jobs
from drynpu.consistency.support import Support, SupportIndex
from drynpu.consistency.workers import Worker, both

# A card rounds otherwise than a CPU. The dry run's arithmetic is the CPU's.
_TOLERANCE_OF_A_CARD, _TOLERANCE_OF_A_DRY_RUN = 1e-3, 1e-4
_MAX_INDIRECT_TESTS = 3


@dataclass
class Device:
    """An environment's two workers."""

    cpu: Worker
    npu: Worker
    facts: dict[str, Any]


def upstream_job(suite: Suite, evidence: Evidence) -> Job:
    folder = suite.folder.absolute()
    return Job("upstream", evidence.test, str(folder / evidence.file), str(folder))


@dataclass
class Checker:
    library: Library
    suite: Suite | None
    max_tests: int
    timeout: float
    own_tests: tuple[Path, ...] = ()
    only_bundled: bool = False

    @cached_property
    def bundled(self) -> BundledChecks:
        return BundledChecks(self.library)

    def check(self, result: Result, device: Device, doing: Callable[[str], None]) -> Run:
        support = result.support or Support(
            "A2", SupportIndex(bundled_table(device.facts["torch"]), self.library).find(result.name)
        )
        is_simulated = device.facts["simulated"]
        tolerance = _TOLERANCE_OF_A_DRY_RUN if is_simulated else _TOLERANCE_OF_A_CARD
        judge = Judge(result.name, Limits(support, is_simulated), tolerance)
        bench = Bench(device.cpu, device.npu, judge, self.library.module_of(result.name), self.timeout)
        with contextlib.closing(bench):
            run = Run(device.facts, available=True, limits=bench.limits)
            doing("your test")
            run.own_tests = [files.examine(bench, file) for file in self.own_tests]
            doing("tests and examples")
            self._check(result, support, bench, run, doing)
        return run

    def _check(self, result: Result, support: Support, bench: Bench, run: Run, doing: Callable[[str], None]) -> None:
        tables = [] if result.about.get("value") else self.library.entries(result.name)  # torch.bfloat16 is no method
        jobs = self._tests(result)
        watched = [replace(job, watched=True) for job in jobs + [job for own in run.own_tests for job in own.jobs]]
        if not self.only_bundled:
            watched += [*self._indirect_tests(result, jobs), Job("example", "", watched=True)]
            operators = [entry.api for entry in tables if "op_db" in entry.tables]
            jobs += [Job("opinfo", api, dtypes=tuple(support.dtypes)) for api in operators[:1]]
        perform = partial(run_jobs, timeout=self.timeout, **bench.task)
        on_cpu, on_npu = both(partial(perform, bench.cpu, watched), partial(perform, bench.npu, jobs + watched))
        run.outcomes = [one for one in on_npu.outcomes if not one.job.watched]
        run.watched = [one for one in on_cpu.outcomes if one.job.kind != "example" and one.case]
        replays = Replays(bench)
        found = []
        if not self.only_bundled:
            doing("invented calls")
            owner = result.name.rpartition(".")[0] if result.about.get("kind") in ("method", "attribute") else ""
            classes = self.library.entries(owner) if owner[:9] in ("torch.nn.", "torch.opt") else tables
            is_tabled = any({"module_db", "optim_db"} & {*entry.tables} for entry in classes)
            samples = [{**one, "origin": "OpInfo"} for one in on_npu.samples]
            run.invention = check_invented(bench, arguments_of(on_cpu) + samples, is_tabled)
            replays.has_convicted = any(one.cause == "api" for one in run.invention.outcomes)
            if setups := [Job("example", source, watched=True) for source in run.invention.doubtful_setups[:1]]:
                found = replays.outcomes(
                    *both(partial(perform, bench.cpu, setups), partial(perform, bench.npu, setups))
                )
        doing("recorded calls")
        found += replays.outcomes(on_cpu, on_npu)
        tests.explain(bench, run.outcomes, found)
        calls = found + run.invention.outcomes
        run.outcomes += [one for own in run.own_tests for one in own.outcomes]
        run.outcomes += [one for one in calls if one.status != "skipped"]
        run.set_aside = [one for one in calls if one.status == "skipped"]

    def _tests(self, result: Result) -> list[Job]:
        jobs = self.bundled.jobs(result.name)
        result.bundled = list(dict.fromkeys(Path(job.file) for job in jobs))
        # The comparison with the CPU stands in for the tests over OpInfo, whose files take minutes to import.
        direct = [one for one in (result.coverage.direct if result.coverage else []) if one.how != "table"]
        result.tests_left_out = len(direct[self.max_tests :])
        return jobs + [upstream_job(self.suite, one) for one in direct[: self.max_tests] if self.suite]

    def _indirect_tests(self, result: Result, direct: list[Job]) -> list[Job]:
        """From one file, since importing it costs more than its tests do."""
        coverage, room = result.coverage, min(_MAX_INDIRECT_TESTS, self.max_tests - len(direct))
        if not (coverage and self.suite) or room <= 0:
            return []
        evidence = [one for one in coverage.evidence + coverage.candidates if one.test and not one.direct]
        jobs = [replace(upstream_job(self.suite, one), watched=True) for one in evidence if one.how != "table"]
        imported = {job.file for job in direct}
        jobs.sort(key=lambda job: (job.file not in imported, "inductor" in job.file.removeprefix(job.suite)))
        return [job for job in jobs if job.file == jobs[0].file][:room]
