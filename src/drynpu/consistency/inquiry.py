"""The order of the work, for each of the four commands. Each step is another module's."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from drynpu.ascend.support import bundled_table
from drynpu.ascend.support_docs import read_docs
from drynpu.consistency import confirming, lookup
from drynpu.consistency.audit.coverage import Coverage, Suite
from drynpu.consistency.audit.library import Library
from drynpu.consistency.checker import Checker, Device
from drynpu.consistency.environments import Environment
from drynpu.consistency.results import Report, Run
from drynpu.consistency.submitting.emitting import emit_test
from drynpu.consistency.support import Support, SupportIndex
from drynpu.progress import progress_bar
from drynpu.torch_install import find_torch


@dataclass(frozen=True)
class Request:
    command: str
    names: list[str]  # for `check`, none means all that are bundled
    environments: list[Environment]
    members: bool = False
    tests: Path | None = None
    trace: bool = False
    family: str = "A2"
    chip: str | None = None  # the model to simulate
    docs: Path | None = None
    max_tests: int = 5
    timeout: float = 60
    own_tests: tuple[Path, ...] = ()
    emit_to: Path | None = None


def inquire(request: Request) -> Report:
    torch = find_torch()
    library = Library(torch.folder)
    report = Report(request.command, lookup.results_for(request.names), torch.version.partition("+")[0])
    # Inputs come first, so that a bad one is refused before anything slow.
    read_table = partial(read_docs, request.docs) if request.docs else bundled_table
    table = read_table(report.torch)
    if request.tests:
        with progress_bar("Indexing the tests") as show:
            report.suite = Suite(request.tests, library, show)
    checker = Checker(library, report.suite, request.max_tests, request.timeout, request.own_tests, not request.names)
    if request.members:
        report.results = lookup.with_members(report.results, request.environments[0])
    if not request.names:
        report.results = lookup.results_for(sorted(checker.bundled.by_api))

    with contextlib.ExitStack() as workers:
        devices = _start(request, workers) if request.command in ("check", "verify") else []
        descriptions = [lookup.describe_on(device.npu, report.results, library) for device in devices]
        if devices:
            report.environments = [device.facts for device in devices]
            report.torch = ", ".join(dict.fromkeys(device.facts["torch"] for device in devices))
            table = table if report.torch.startswith(f"{table.release}.") else read_table(devices[0].facts["torch"])
        index = SupportIndex(table, library)
        lookup.identify(report.results, descriptions or [lookup.describe_from_source(report.results, library)], index)
        if report.suite:
            _audit(report, report.suite, request)
        if request.command in ("support", "verify"):
            report.docs, report.docs_release = index.source, index.release
            for result in report.results:
                result.support = Support(request.family, index.find(result.name) if result.name else None)
        for device, described in zip(devices, descriptions, strict=True):
            _check(report, checker, device, described, request)
    return report


def _start(request: Request, workers: contextlib.ExitStack) -> list[Device]:
    devices = []
    with progress_bar("Starting the device") as show:
        for done, environment in enumerate(request.environments):
            show(done, len(request.environments))
            cpu = workers.enter_context(environment.without_device.worker())
            npu = workers.enter_context(environment.with_device(request.chip).worker())
            cpu.start()
            npu.heartbeat = show.beat
            devices.append(Device(cpu, npu, npu.identify()))
    return devices


def _audit(report: Report, suite: Suite, request: Request) -> None:
    with progress_bar("Auditing") as show:
        for done, result in enumerate(report.results, 1):
            result.coverage = suite.coverage(result.name) if result.name else Coverage()
            result.is_known_elsewhere |= bool(result.coverage.evidence)
            show(done, len(report.results))
    if request.trace:
        with request.environments[0].worker() as worker:
            confirming.trace(report.results, suite, worker, request.max_tests, request.timeout)


def _check(report: Report, checker: Checker, device: Device, described: lookup.Descriptions, request: Request) -> None:
    with progress_bar(f"Checking on torch {device.facts['torch']}") as show:
        device.cpu.heartbeat = device.npu.heartbeat = show.beat
        for done, result in enumerate(report.results):

            def doing(step: str, done: int = done, api: str = result.name) -> None:
                show(done, len(report.results), f"{api}: {step}")

            result.runs = result.runs or []
            if not result.name:
                continue
            is_there = described[result.name]["exists"]
            result.runs.append(checker.check(result, device, doing) if is_there else Run(device.facts, False))
            if request.emit_to and sum(run.available for run in result.runs) == is_there == 1:
                doing("writing its test")
                module = checker.library.module_of(result.name)
                emit_test(result, result.runs[-1], device.npu, module, request.timeout, request.emit_to)
