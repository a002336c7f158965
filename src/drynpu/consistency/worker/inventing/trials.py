"""Tries snippets on the CPU: whether each works, how far into the API it gets, and what it changes."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import os
import re
import sys
import time
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from drynpu.consistency.worker import errors, sandbox
from drynpu.consistency.worker.forking import Emit, forked
from drynpu.consistency.worker.snippets import ENTER, LEAVE, Scope, Snippet
from drynpu.consistency.worker.subject import Subject

_LEVELS = ("debug", "info", "warning", "error")
_SECONDS = 10
_SECONDS_TO_COMPILE = 90


@dataclass
class Trial:
    status: str  # works, refused by the API, unready if it did not get as far as the call, or hung
    lines: list[int] = field(default_factory=list)  # of the API's file, that ran
    error: dict[str, Any] = field(default_factory=dict)
    result: str = ""  # a summary, which tells one result from another
    changes: int = 0
    has_tensors: bool = False
    prints: bool = False
    is_odd: bool = False  # no call to open a test with: it warns, gives an empty tensor, or has `out` or `generator`
    overrides: bool = False
    uses: list[list[str]] = field(default_factory=list)  # steps that might follow, each list an alternative
    logger: str = ""  # that it writes to
    has_spread: bool = False  # it may have changed something that outlives it
    cpu_seconds: float = 0


def attempt(snippets: list[Snippet], subject: Subject, scratch: str, is_quick: bool) -> Iterator[Trial]:
    """One fork goes on until a snippet is seen to leave something behind. `is_quick` observes nothing."""
    done = 0
    while done < len(snippets):
        with contextlib.closing(forked(partial(_run, snippets[done:], subject, scratch, is_quick), _SECONDS)) as events:
            for event in events:
                if (kind := event.pop("event")) != "compiling":
                    done += 1
                    is_hung = event.get("hung", False)
                    yield Trial(**event) if kind == "tried" else Trial("hung" if is_hung else "unready")


def _run(snippets: list[Snippet], subject: Subject, scratch: str, is_quick: bool, emit: Emit) -> None:
    warnings.simplefilter("ignore")

    def wait_for_compilers(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[0] in ("torch._dynamo", "torch._inductor.compile_fx"):
            emit("compiling", seconds=_SECONDS_TO_COMPILE)

    sys.addaudithook(wait_for_compilers)
    for snippet in snippets:
        sandbox.move_to_new_folder(scratch)
        start, scope = time.process_time(), Scope(snippet, "cpu")
        trial = _try(snippet, scope, subject, is_quick)
        emit("tried", **{**vars(trial), "cpu_seconds": time.process_time() - start})
        if trial.has_spread:
            return
        with contextlib.suppress(Exception):
            scope.cleanups.close()


def _try(snippet: Snippet, scope: Scope, subject: Subject, is_quick: bool) -> Trial:
    trial, printed = Trial("unready"), io.StringIO()
    try:
        scope.set_up()
        trial.overrides = _overrides(snippet, scope, subject)
        before = {} if is_quick else scope.facts(subject)
        trial.has_tensors = bool(scope.devices())
        trial.status = "refused"
        with (
            _lines_run(subject, trial),
            contextlib.redirect_stdout(printed),
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            scope.step(snippet["steps"][0])
        result = scope.variables.get("result")
        is_empty = type(result) is torch.Tensor and not result.numel()
        trial.is_odd = bool(said) or is_empty or bool(re.search(r"\b(out|generator)=", snippet["steps"][0]))
        seen = []
        for step in snippet["steps"][1:]:
            seen += [] if is_quick else [scope.facts(subject)]
            scope.step(step)
    except (Exception, SystemExit) as error:
        trial.error = errors.described(error)
        return trial
    if os.listdir():  # it took a guessed name for a path, and a test would leave files about
        return Trial("unready")
    trial.status, trial.prints = "works", bool(printed.getvalue())
    if not is_quick:
        seen.append(scope.facts(subject))
        changed = {key: value for facts in seen for key, value in facts.items() if before.get(key) != value}
        trial.has_spread = any(re.match(r"(\w+\()*(torch|sys)\.", key) or key in snippet["probes"] for key in changed)
        trial.has_spread |= not subject.owner and changed.get("result") == "None"
        trial.changes = sum("result" not in key for key in changed)
        trial.result = str(hash(str(changed)))
        trial.result = "None" if changed.get("result") == "None" and not trial.changes else trial.result
        trial.changes *= ", out=" not in snippet["steps"][0]  # that is its result, and no further effect
        # A module is moved when it is used. Made on the device, it would draw other weights than on the CPU.
        if not isinstance(result, torch.nn.Module):
            trial.has_tensors |= "device=device" in snippet["steps"][0]  # `device_type`, or a variable made of it
        trial.uses = _uses(scope.variables, trial.has_tensors or not subject.owner)
    return trial


def _overrides(snippet: Snippet, scope: Scope, subject: Subject) -> bool:
    """Whether the call would reach something else than the API."""
    receiver = snippet["steps"][0].removeprefix("result = ").partition(".")[0]
    if subject.kind not in ("method", "property") or receiver not in scope.variables:
        return False
    value = scope.variables[receiver]
    if inspect.isclass(value) or inspect.ismodule(value):
        return False
    if not isinstance(value, subject.owner):
        raise TypeError("the receiver is of another class")
    classes = type(value).__mro__
    return any(subject.member in vars(cls) for cls in classes[: classes.index(subject.owner)])


@contextlib.contextmanager
def _lines_run(subject: Subject, trial: Trial) -> Iterator[None]:
    file, seen = getattr(subject.module, "__file__", None), set()

    def trace(frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            seen.add(frame.f_lineno)
        elif (
            event == "call"
            and frame.f_code.co_name in _LEVELS
            and frame.f_back
            and frame.f_back.f_code.co_filename == file
        ):
            logger = frame.f_locals.get("self")
            trial.logger = logger.name if isinstance(logger, logging.Logger) else trial.logger
        return trace if frame.f_code.co_filename == file else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        trial.lines += seen


def _uses(variables: dict[str, Any], may_take_tensors: bool) -> list[list[str]]:
    """Much of what an API does shows only when its result, or what it changed, is used."""
    result, found = variables["result"], []
    backward = "output.sum().backward()"
    if type(result).__name__ == "RemovableHandle" and not may_take_tensors:
        return [["result.remove()"]]
    if type(result).__name__ == "RemovableHandle":
        runs = [f"output = {name}(x)" for name in ("module", "layer", "scripted") if name in variables]
        runs = runs or (["optimizer.step()"] if "optimizer" in variables else ["output = Net().to(device_type)(leaf)"])
        runs += ["output = Net().to(device_type)(leaf)", "output = leaf * 2"]
        return [[run, *[backward] * run.startswith("output"), "result.remove()"] for run in runs]
    if isinstance(result, torch.optim.Optimizer):
        return [["result.step()", "result.step()"]]
    if isinstance(result, torch.optim.lr_scheduler.LRScheduler):
        return [["result.step()", "result.step()"]]
    if isinstance(result, torch.Tensor):
        return [["result.sum().backward()"]] if result.requires_grad and not result.is_leaf else []
    if hasattr(type(result), "__enter__"):
        found.append([ENTER, LEAVE])
    if isinstance(result, torch.nn.Module):
        inputs = ["x", "batch", "image", "x, y", "positions"]
        forwards = [["result.to(device_type)", f"output = result({given})"] for given in inputs]
        found += [one for run in forwards for one in ([*run, backward], run)]
    elif callable(result) and not inspect.isclass(result):
        calls = [[f"output = result({given})"] for given in ("x", "leaf", "x, y", "", "2")]
        decorates = [["output = result(double)(x)"]]
        found += calls + decorates if {"double", "first", "rectify"} & variables.keys() else decorates + calls
        found += [["output = result(None, bucket).wait()"]] * ("distributed" in str(getattr(result, "__module__", "")))
    is_shown = isinstance(result, str | bytes | list | tuple | dict | set | type | torch.UntypedStorage)
    if not is_shown and (hasattr(result, "__iter__") or hasattr(result, "__getitem__")):
        found.append(["output = list(itertools.islice(result, 8))"])
    return found
