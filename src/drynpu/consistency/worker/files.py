"""Runs a whole test file: as it is, and then with each fault planted in the API."""

from __future__ import annotations

import contextlib
import importlib
import unittest
from functools import partial
from pathlib import Path
from typing import Any

from drynpu.consistency.worker import errors, sandbox
from drynpu.consistency.worker.faults import planted
from drynpu.consistency.worker.forking import Emit, can_fork, forked
from drynpu.consistency.worker.loading import cases_of_file, provide_expecttest
from drynpu.consistency.worker.subject import Subject

_HELPERS = "torch.testing._internal.common_utils"


def run_file(task: dict[str, Any], emit: Emit) -> None:
    """`source`, if it is given, is the text of a file that is not written yet."""
    file = Path(task["file"]).absolute()
    if "source" in task:
        sandbox.confine(task["scratch"])
        file.write_text(task["source"], encoding="utf-8")
    provide_expecttest()
    if _HELPERS.encode() in file.read_bytes():
        with contextlib.suppress(ImportError):
            importlib.import_module(_HELPERS)  # once, for all the runs
    assert can_fork(), f"importing {_HELPERS} started the device"
    only = None
    for fault in ["", *task["faults"]]:
        results = []
        for event in forked(partial(_run, str(file), task, fault, only), task["seconds"]):
            emit(event.pop("event").replace("died", "ended"), **event, fault=fault, seconds=4 * task["seconds"])
            results += [event] * ("status" in event)
        if not fault:  # only a test that passes, and calls the API, can notice a fault in it
            only = [one["case"] for one in results if one["status"] == "passed" and one["calls"] and "upset" not in one]
            if not only or ("source" in task and any(one["status"] != "passed" for one in results)):
                return


def _run(file: str, task: dict[str, Any], fault: str, only: list[str] | None, emit: Emit) -> None:
    sandbox.move_to_new_folder(task["scratch"])
    subject = Subject(task["api"])
    emit("start", case=None, seconds=3 * task["seconds"])
    cases = cases_of_file(file, task["device"])
    for name, case in cases.items():
        if only is not None and name not in only:
            continue
        emit("start", case=name, seconds=task["seconds"])
        with planted(subject, fault, task["device"]) as calls:
            outcome = _attempt(case, file)
        if outcome["status"] == "failed" and not fault and "source" not in task:
            # Our stand-in for the API can upset a test, which would then seem to notice every fault.
            outcome = _attempt(case, file) | {"upset": True}
        counts = {"calls": calls.count, "with_tensors": calls.with_tensors, "on_device": calls.on_device}
        emit("result", case=name, **outcome, **counts)
        if fault and outcome["status"] == "failed":
            return


def _attempt(case: Any, file: str) -> dict[str, Any]:
    try:
        case()
    except unittest.SkipTest as reason:
        return {"status": "skipped", "message": str(reason)[:300]}
    except BaseException as error:
        return {"status": "failed", "message": errors.message_of(error), "line": errors.place_in(error, file)[0]}
    return {"status": "passed", "message": ""}
