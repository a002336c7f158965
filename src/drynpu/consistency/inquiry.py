"""The steps that the four commands are made of."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from drynpu.ascend.support import bundled_table
from drynpu.ascend.support_docs import read_docs
from drynpu.consistency import running
from drynpu.consistency.audit.coverage import Coverage, Evidence, Suite
from drynpu.consistency.audit.library import Library
from drynpu.consistency.bundled import BundledChecks, files_to_submit
from drynpu.consistency.environments import Environment
from drynpu.consistency.names import MAX_NAMES, full_name
from drynpu.consistency.progress import progress_bar
from drynpu.consistency.results import Report, Result, Run
from drynpu.consistency.running import Job
from drynpu.consistency.support import Support, SupportIndex
from drynpu.errors import DrynpuError, say
from drynpu.files import write_file
from drynpu.torch_install import find_torch

_DESCRIBE_SECONDS = 120
Descriptions = dict[str, dict[str, Any]]


def _results(names: list[str]) -> list[Result]:
    if len(names) > MAX_NAMES:
        raise DrynpuError(f"{len(names):,} APIs are too many for one run. Give at most {MAX_NAMES:,}.")
    return [Result(typed, full_name(typed) or "") for typed in names]


def _describe(environment: Environment, names: list[str], members: bool = False) -> tuple[dict[str, Any], Descriptions]:
    facts: dict[str, Any] = {}
    described: Descriptions = {}
    with closing(environment.events({"describe": names, "members": members}, _DESCRIBE_SECONDS)) as events:
        for event in events:
            kind = event.pop("event")
            if kind == "ready":
                facts = {**event, "executable": environment.python}
            elif kind == "described":
                described[event.pop("name")] = event
            elif kind == "died":
                raise DrynpuError(f"{environment.python} could not look up the names: {event['message']}")
    return facts, described


class Inquiry:
    def __init__(self, command: str, names: list[str]) -> None:
        torch = find_torch()
        self._library = Library(torch.folder)
        self._support = SupportIndex(bundled_table(torch.version), self._library)
        self._devices: list[tuple[Environment, dict[str, Any], Descriptions]] = []
        self.report = Report(command, _results(names), torch.version.partition("+")[0])

    @cached_property
    def _bundled(self) -> BundledChecks:
        return BundledChecks(self._library)

    @property
    def _named(self) -> list[Result]:
        return [result for result in self.report.results if result.name]

    # Inputs come first, so that a bad one is refused before anything slow.

    def open_suite(self, folder: Path) -> None:
        with progress_bar("Indexing the tests") as show:
            self.report.suite = Suite(folder, self._library, show)

    def open_docs(self, folder: Path) -> None:
        self._support = SupportIndex(read_docs(folder, self.report.torch), self._library)

    def take_bundled_apis(self) -> None:
        self.report.results = _results(sorted(self._bundled.by_api))

    def expand_members(self, environment: Environment) -> None:
        _, described = _describe(environment, [result.name for result in self._named], members=True)
        listed = [described.get(one.name, {}).get("members") or [one.api] for one in self.report.results]
        self.report.results = _results(list(dict.fromkeys(name for names in listed for name in names)))

    def look_up(self) -> None:
        """Whether each name exists. torch is imported only for those that its source does not define."""
        doubtful = [result.name for result in self._named if not self._library.defines(result.name)]
        described: Descriptions = {}
        if doubtful:
            environment = Environment(sys.executable)
            is_the_devices = any("npu" in name.replace("_", ".").split(".") for name in doubtful)
            _, described = _describe(environment.with_device() if is_the_devices else environment, doubtful)
        for result in self._named:
            self._identify(result, [described.get(result.name, {"exists": True})])

    def look_up_on(self, environments: list[Environment]) -> None:
        names = list(dict.fromkeys(result.name for result in self._named))
        with progress_bar("Starting the device") as show:
            for done, environment in enumerate(environments):
                show(done, len(environments))
                facts, described = _describe(environment, names)
                for name in names:
                    # An attribute that __init__ sets is in the source, and not on the class.
                    if not described[name]["exists"] and self._library.is_instance_attribute(name):
                        described[name] = {"exists": True, "kind": "attribute"}
                self._devices.append((environment, facts, described))
        self.report.environments = [facts for _, facts, _ in self._devices]
        self.report.torch = ", ".join(dict.fromkeys(facts["torch"] for facts in self.report.environments))
        for result in self._named:
            self._identify(result, [described[result.name] for _, _, described in self._devices])

    def _identify(self, result: Result, answers: list[dict[str, Any]]) -> None:
        result.about = next((answer for answer in answers if answer["exists"]), {})
        result.exists = bool(result.about)
        if not result.exists:
            result.is_known_elsewhere = bool(self._support.find(result.name))
            close = [*answers[0]["suggestions"], *self._support.names_like(result.name)]
            result.suggestions = [name for name in dict.fromkeys(close) if name != result.name][:3]

    def audit(self) -> None:
        assert self.report.suite
        with progress_bar("Auditing") as show:
            for done, result in enumerate(self.report.results, 1):
                result.coverage = self.report.suite.coverage(result.name) if result.name else Coverage()
                result.is_known_elsewhere |= bool(result.coverage.evidence)
                show(done, len(self.report.results))

    def trace(self, environment: Environment, limit: int, timeout: float) -> None:
        """Runs the strongest candidates on the CPU, and keeps what the run does not refute."""
        watched: dict[tuple[str, str], list[str]] = defaultdict(list)
        for result in self._named:
            assert result.coverage
            for listed in (result.coverage.evidence, result.coverage.candidates):
                for evidence in [one for one in listed if one.test and one.how != "table"][:limit]:
                    watched[evidence.file, evidence.test].append(result.name)
        jobs = {key: replace(self._upstream(*key), trace=tuple(names)) for key, names in watched.items()}
        with progress_bar("Tracing") as show:
            outcomes = running.run_jobs(environment, list(jobs.values()), timeout, show.counter(len(jobs)))

        def traced(evidence: Evidence, api: str) -> Evidence:
            job = jobs.get((evidence.file, evidence.test))
            ran = outcomes[job] if job and api in job.trace else []
            passed = [outcome for outcome in ran if outcome.status == "passed"]
            if any(outcome.reached.get(api) for outcome in ran):
                return replace(evidence, traced="confirmed", certain=True)
            if not passed:
                return replace(evidence, traced="not run")
            if api not in passed[0].reached:
                return replace(evidence, traced="not observable")
            return replace(evidence, traced="not reached", certain=False)

        for result in self._named:
            assert result.coverage
            judged = [traced(one, result.name) for one in result.coverage.evidence + result.coverage.candidates]
            judged.sort(key=lambda evidence: (not evidence.direct, evidence.traced != "confirmed"))
            result.coverage = Coverage([e for e in judged if e.certain], [e for e in judged if not e.certain])

    def support(self, family: str) -> None:
        self.report.docs, self.report.docs_release = self._support.source, self._support.release
        for result in self.report.results:
            result.support = Support(family, self._support.find(result.name) if result.name else None)

    def check(self, limit: int, timeout: float) -> None:
        plans = {result.name: self._jobs(result, limit) for result in self._named if result.exists}
        for result in self.report.results:
            result.runs = []
        for environment, facts, described in self._devices:
            available = {name: jobs for name, jobs in plans.items() if described[name]["exists"]}
            jobs = list(dict.fromkeys(job for planned in available.values() for job in planned))
            with progress_bar(f"Checking on torch {facts['torch']}") as show:
                outcomes = running.check(environment, jobs, timeout, show.counter(len(jobs)))
            for result in self._named:
                mine = [outcome for job in available.get(result.name, []) for outcome in outcomes[job]]
                assert result.runs is not None
                result.runs.append(Run(facts, result.name in available, mine))

    def _jobs(self, result: Result, limit: int) -> list[Job]:
        jobs = self._bundled.jobs(result.name)
        result.bundled = list(dict.fromkeys(Path(job.file) for job in jobs))
        # The comparison with the CPU stands in for the tests over OpInfo, whose files take minutes to import.
        direct = [one for one in (result.coverage.direct if result.coverage else []) if one.how != "table"]
        jobs += [self._upstream(evidence.file, evidence.test) for evidence in direct[:limit]]
        result.tests_left_out = len(direct[limit:])
        is_constant = bool(result.about.get("value"))  # OpInfo's "bfloat16" is the method, and not the dtype
        entries = [] if is_constant else self._library.entries(result.name)
        if operator := next((entry.api for entry in entries if "op_db" in entry.tables), None):
            dtypes = (result.support or Support("A2", self._support.find(result.name))).dtypes
            jobs.append(Job("opinfo", operator, dtypes=tuple(dtypes)))
        return jobs

    def _upstream(self, file: str, test: str) -> Job:
        assert self.report.suite
        folder = self.report.suite.folder.absolute()
        return Job("upstream", test, str(folder / file), str(folder))

    def emit_tests(self, folder: Path) -> None:
        for result in self._named:
            if not result.exists:
                continue
            files = files_to_submit(result.name, self._library.module_of(result.name), result.bundled)
            for name, text in files.items():
                path = folder / name
                if not os.path.lexists(path):
                    write_file(path, text)
                elif not path.is_file() or path.read_bytes() != text.encode():
                    say(f"{path} exists and differs, so it was kept. Move it away to get a new one.")
                    continue
                result.emitted.append(path)
