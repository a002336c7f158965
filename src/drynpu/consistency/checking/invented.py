"""Runs invented calls on both devices, and keeps those that match and notice a planted fault."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from drynpu.consistency.checking.bench import Bench
from drynpu.consistency.checking.comparing import Key, Trace, compare, is_random, tensor_devices
from drynpu.consistency.checking.convicting import Finding, Retrial, left_on_the_host
from drynpu.consistency.checking.limits import is_about_placement
from drynpu.consistency.running import Job, Outcome
from drynpu.consistency.workers import Worker, both

Snippet = dict[str, Any]
_SECONDS_TO_INVENT = 240  # of silence; the tables take long to import
_DRAWS, _MAX_CONVICTIONS = 100, 2
_ENOUGH = 2  # calls that notice every fault; further ones are tried with one
_ON_DEVICE = ", device=device_type"


@dataclass
class Specimen:
    """A snippet that behaves alike on both devices, with what it does."""

    snippet: Snippet
    cpu: Trace
    npu: Trace
    ignored: set[Key]
    notices: list[str]


@dataclass
class Invention:
    outcomes: list[Outcome] = field(default_factory=list)
    specimens: list[Specimen] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # those that would be faults in this API
    tried: int = 0
    reason: str = ""  # why none works
    doubtful_setups: list[str] = field(default_factory=list)  # which differ on the npu, and may call the API


def source_of(snippet: Snippet) -> str:
    steps = [f"{step} pass" if step.endswith(":") else step for step in snippet["steps"] if not step.startswith("#")]
    return "\n".join([*snippet["imports"], *snippet["definitions"], *snippet["setup"], *steps])


def check_invented(bench: Bench, recorded: list[dict[str, Any]], is_tabled: bool) -> Invention:
    told = bench.cpu.ask("invent", _SECONDS_TO_INVENT, recorded=recorded, tabled=is_tabled, **bench.task)[-1]
    if told["event"] != "invented":
        return Invention(reason=told["message"])
    invention = Invention(faults=told["faults"], tried=told["tried"], reason=told["reason"])
    for snippet in told["snippets"]:
        if sum(one.status == "failed" for one in invention.outcomes) < _MAX_CONVICTIONS:
            _check(bench, snippet, invention)
    return invention


def _trace(bench: Bench, worker: Worker, snippet: Snippet, **options: Any) -> Trace:
    trace: Trace = {"snapshots": [], "raised": None}
    task = {**bench.task, "snippet": snippet, "draws": snippet.get("draws"), **options}
    for event in worker.ask("snippet", 2 * bench.timeout, **task):
        if (kind := event.pop("event")) == "observed":
            trace["snapshots"].append(event)
        elif kind == "drawn":
            trace["moments"] = event["moments"]
        else:
            trace["raised"] = {"type": "a crash", "text": "", "deliberate": False, **event}
    return trace


def _with_host_tensors(bench: Bench, snippet: Snippet, npu: Trace) -> tuple[Snippet, Trace]:
    """Some tensors have to stay on the host on any accelerator, as lengths do. It learns which."""
    setup = snippet["setup"]
    placed = [n for n, line in enumerate(setup) if _ON_DEVICE in line]
    if npu["raised"] and is_about_placement(npu["raised"]["message"]) and len(placed) > 1:
        for n in placed[::-1][:4]:
            other = {**snippet, "setup": [*setup[:n], setup[n].replace(_ON_DEVICE, ""), *setup[n + 1 :]]}
            if not (trace := _trace(bench, bench.npu, other))["raised"]:
                return other, trace
    return snippet, npu


def _retry(bench: Bench, snippet: Snippet) -> Retrial:
    cpu, npu = bench.spare
    run = partial(_trace, bench, snippet=snippet)
    pairs = [both(partial(run, cpu, variation=n), partial(run, npu)) for n in (2, 3)]
    controls = [run(cpu, control=device, draws=0) for device in ("meta", "cuda") if "device_type" in source_of(snippet)]
    # As an argument, as opposed to the place of a tensor or a module.
    given = re.sub(r"torch\.tensor\(.*|\.to\(device_type\)|^backend = .*", "", source_of(snippet), flags=re.MULTILINE)
    return Retrial(pairs, controls, run(cpu, rehearse=True), names_the_device="device_type" in given)


def _check(bench: Bench, snippet: Snippet, invention: Invention) -> None:
    judge, run = bench.judge, partial(_trace, bench)
    cpu, npu = both(partial(run, bench.cpu, snippet), partial(run, bench.npu, snippet))
    if bool(cpu["raised"]) != snippet.get("refused", False):  # it leaned on what an earlier trial had left
        return
    if not cpu["raised"]:
        snippet, npu = _with_host_tensors(bench, snippet, npu)
    # Tensors that were never written to may happen to be alike.
    is_doubtful = compare(cpu, npu, judge.tolerance).differences or tensor_devices(cpu) - tensor_devices(cpu, 1)
    unsteady = judge.unsteady(cpu, run(bench.cpu, snippet, variation=1)) if is_doubtful else set()
    if is_random(cpu, npu) and not (cpu["raised"] or npu["raised"]):
        snippet = {**snippet, "draws": _DRAWS}
        cpu, npu = both(partial(run, bench.cpu, snippet), partial(run, bench.npu, snippet))
    finding = judge.decide(cpu, npu, partial(_retry, bench, snippet), unsteady)
    if finding.status == "matches" and left_on_the_host(npu):
        control = run(bench.cpu, snippet, control="meta", draws=0)
        if (left := left_on_the_host(npu, control)) and left_on_the_host(run(bench.spare[1], snippet), control):
            finding = Finding("differs", f"{left[0]} is on the cpu, where PyTorch keeps it on its inputs' device")

    case = snippet["steps"][0].rpartition("\n")[2].strip().removeprefix("result = ")
    outcome = Outcome(Job("invented", snippet["origin"]), case, "skipped", calls=1, source=source_of(snippet))
    outcome.takes_tensors = bool(tensor_devices(cpu, 1)) and not cpu["raised"]
    outcome.touched = "npu" in tensor_devices(npu)
    bench.enter(finding, outcome)
    invention.outcomes.append(outcome)
    if finding.reason.startswith(("its setup fails:", "before the call")) and not finding.limit:
        invention.doubtful_setups.append(source_of({**snippet, "steps": []}))
    faults = [one for one in invention.faults if one != "raises"]  # which every call notices
    if finding.status == "matches":
        is_wanted = snippet["goes_further"] or (
            outcome.touched and not any(one.on_device for one in invention.outcomes)
        )
        if not is_wanted and sum(one.notices == faults for one in invention.specimens) >= _ENOUGH:
            faults = faults[:1]
        for fault in faults:
            if compare(cpu, run(bench.npu, snippet, fault=fault), judge.tolerance, finding.ignored).differences:
                outcome.notices.append(fault)
        if not outcome.notices:
            outcome.message = "it notices no planted fault"
            return
        outcome.matched, outcome.on_device = 1, outcome.touched
    elif finding.status != "raises alike":
        return
    elif not invention.specimens:
        outcome.message = f"it raises on both: {cpu['raised']['message']}"
        return
    outcome.status = "passed"
    invention.specimens.append(Specimen(snippet, cpu, npu, finding.ignored, outcome.notices))
