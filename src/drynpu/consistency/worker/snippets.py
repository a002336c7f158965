"""Runs a snippet, which is a few lines that lead up to one call of the API, and observes it after each step.

A snippet has `imports`, `definitions`, `setup` and `steps`, the first of which is the call. The facts of its variables
and of its `probes` are taken throughout. Its `baseline` is taken once, to learn whether its tools work.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import linecache
import math
import random
import re
import statistics
import sys
import tempfile
import traceback
import types
import unittest
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from drynpu.consistency.worker import errors, sandbox
from drynpu.consistency.worker.facts import Facts, devices_in, global_state, observe, unobserved
from drynpu.consistency.worker.faults import planted
from drynpu.consistency.worker.forking import Emit, can_fork
from drynpu.consistency.worker.subject import Subject

Snippet = dict[str, Any]
ENTER, LEAVE = "with result as entered:", "# after the block"
_ABOUT_DEVICES = re.compile(r"accelerator|privateuse|is_available|device_count|current_device|get_device_module").search
_BACKEND_VARIABLE = "_privateuse1_backend_name"  # reading it asks without a call
_M_PERTURB = -6


class Scope:
    """A module in which a snippet runs as it would in a test's body."""

    def __init__(self, snippet: Snippet, device: str, name: str = "snippet") -> None:
        self.cleanups = contextlib.ExitStack()
        self._snippet = snippet
        self.variables = vars(sys.modules.setdefault(name, types.ModuleType(name)))
        self.variables.clear()
        case = types.SimpleNamespace(addCleanup=self.cleanups.callback, assertLogs=unittest.TestCase().assertLogs)
        self.variables.update(__name__=name, device_type=device, self=case)

    def run(self, source: str) -> None:
        file = f"{tempfile.gettempdir()}/snippet_{abs(hash(source))}.py"
        linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # TorchScript reads it
        self.variables["__file__"] = file
        exec(compile(source, file, "exec", dont_inherit=True), self.variables)

    def set_up(self) -> None:
        random.seed(0)
        torch.default_generator.manual_seed(0)
        self.run("\n".join(self._snippet["imports"] + self._snippet["definitions"]) + "\n")
        self._given = {*self.variables, "record"}
        self.run("\n".join(self._snippet["setup"]) + "\n")

    def step(self, source: str) -> None:
        if source == ENTER:
            self.variables["entered"] = self.variables["result"].__enter__()
        elif source == LEAVE:
            self.variables["result"].__exit__(None, None, None)
        else:
            self.run(source + "\n")

    def evaluated(self, expressions: list[str]) -> dict[str, Any]:
        found = {}
        for expression in expressions:
            with contextlib.suppress(Exception):
                found[expression] = eval(expression, self.variables)
        return found

    def own(self) -> dict[str, Any]:
        return {name: value for name, value in self.variables.items() if name not in self._given and name[0] != "_"}

    def devices(self) -> list[str]:
        """Of the tensors that the steps take and make."""
        named = re.findall(r"(?<![.\"\w])\w+", " ".join(self._snippet["steps"]))
        return devices_in([value for name, value in self.own().items() if name in named])

    def facts(self, subject: Subject) -> Facts:
        holders = [subject.module, subject.parent]
        return observe(self.own() | self.evaluated(self._snippet["probes"])) | observe(global_state(holders), 12)


def _random_states() -> dict[str, list[int]]:
    states = {"cpu": torch.default_generator.get_state()}
    if not can_fork():
        states["npu"] = torch.get_device_module("npu").get_rng_state()
    return {device: torch._C.TensorBase.tolist(state)[:64] for device, state in states.items()}


@contextlib.contextmanager
def draws() -> Iterator[list[str]]:
    """Afterwards, the devices whose default generators were drawn from. It waits for the npu, whose errors lag."""
    drawn: list[str] = []
    with unobserved():
        before = _random_states()
    yield drawn
    with unobserved():
        if not can_fork():
            torch.get_device_module("npu").synchronize()
        drawn += [device for device, state in _random_states().items() if state != before.get(device, state)]


@contextlib.contextmanager
def device_questions(subject: Subject, is_on: bool) -> Iterator[list[str]]:
    """What torch's own code asks about the machine's devices meanwhile."""
    asked: list[str] = []
    if hasattr(subject.function, "cache_info") and inspect.isfunction(subject.original):  # it may have asked long ago
        asked += filter(_ABOUT_DEVICES, subject.original.__code__.co_names)

    def notice(frame: types.FrameType, event: str, function: Any) -> None:
        name, caller = (function.__name__, frame) if event == "c_call" else (frame.f_code.co_name, frame.f_back)
        if "call" in event and caller and caller.f_code.co_filename.startswith(errors.TORCH_FOLDER):
            asked.extend([name] if _ABOUT_DEVICES(name) else [])
        if event == "call" and _BACKEND_VARIABLE in frame.f_code.co_names:
            asked.append(_BACKEND_VARIABLE)

    sys.setprofile(notice if is_on else None)
    try:
        yield asked
    finally:
        sys.setprofile(None)


def unsettle(variation: int, device: str) -> None:
    """Whatever a second run gives otherwise is no fact about the API. So make uninitialised memory differ."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_PERTURB, 60 + variation)
    if device == "cpu":  # where this fills it, and changes no result
        torch._C._set_deterministic_algorithms(True, warn_only=True)


def run_snippet(task: dict[str, Any], emit: Emit) -> None:
    """`control` names a device of PyTorch's own to run it on, and `fault` one to plant."""
    sandbox.confine(task["scratch"])
    warnings.simplefilter("ignore")
    snippet, subject, device = task["snippet"], Subject(task["api"]), task.get("control") or task["device"]
    if variation := task.get("variation", 0):
        unsettle(variation, task["device"])
    if task.get("rehearse"):  # which moves the counters behind ids and names
        with contextlib.suppress(Exception), (rehearsal := Scope(snippet, device)).cleanups:
            rehearsal.set_up()
            for step in snippet["steps"]:
                rehearsal.step(step)
    with contextlib.ExitStack() as stack:
        if device == "cuda":
            stack.enter_context(torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True))
        scope = Scope(snippet, device, f"snippet{variation or ''}")
        stack.enter_context(scope.cleanups)
        try:
            scope.set_up()
            baseline = observe(scope.evaluated(snippet["baseline"])) if not task.get("control") else {}
        except (Exception, SystemExit) as error:
            codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
            emit("raised", **errors.described(error), in_api=getattr(subject.function, "__code__", None) in codes)
            return
        emit("observed", facts=scope.facts(subject), devices=scope.devices(), baseline=baseline)
        for step in snippet["steps"]:
            try:
                with draws() as drew, _fault(subject, task, step), device_questions(subject, bool(variation)) as asked:
                    scope.step(step)
            except (Exception, SystemExit) as error:
                emit("raised", **errors.described(error))
                return
            emit("observed", facts=scope.facts(subject), devices=scope.devices(), drew=drew, asked=asked[:1])
    if task.get("draws"):
        emit("drawn", moments=_moments(task, subject))


def _fault(subject: Subject, task: dict[str, Any], step: str) -> contextlib.AbstractContextManager[Any]:
    is_broken = task.get("fault") and step == task["snippet"]["steps"][0]
    return planted(subject, task["fault"], task["device"]) if is_broken else contextlib.nullcontext()


def _moments(task: dict[str, Any], subject: Subject) -> dict[str, list[float]]:
    """A card draws other random numbers, so what can be compared is each tensor's level and spread over many seeds.

    Each is given as a mean and its variance.
    """
    samples: dict[str, list[float]] = {}
    for seed in range(task["draws"]):
        with (scope := Scope(task["snippet"], task["device"])).cleanups:
            scope.set_up()
            torch.manual_seed(seed)
            for step in task["snippet"]["steps"]:
                with _fault(subject, task, step):
                    scope.step(step)
            for key, fact in observe(scope.own()).items():
                # asinh tames long tails.
                if values := [
                    math.asinh(x) for x in (isinstance(fact, dict) and fact["values"]) or () if math.isfinite(x)
                ]:
                    samples.setdefault(f"the mean of {key}", []).append(statistics.fmean(values))
                    samples.setdefault(f"the size of {key}", []).append(statistics.fmean(map(abs, values)))
    return {key: [statistics.fmean(one), statistics.pvariance(one) / len(one)] for key, one in samples.items()}
