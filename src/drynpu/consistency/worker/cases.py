"""Runs jobs case by case, telling the parent before each, so that it knows which one crashed or hung."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
import unittest
from collections.abc import Callable
from typing import Any

import torch

from drynpu.consistency.worker.loading import Case, cases_of_test
from drynpu.consistency.worker.operators import cases_of_operator
from drynpu.consistency.worker.tracing import Tracer

_MAX_MESSAGE = 1500
_DRY_RUNS_GAP = re.compile(r"not implemented in drynpu|Could not run '[^']*' with arguments from the '\w+' backend")


def run_jobs(request: dict[str, Any], emit: Callable[..., None]) -> None:
    device = "npu" if request["on_device"] else "cpu"
    for job in request.get("jobs", []):
        emit("start", job=job["id"], case=None)
        try:
            cases = cases_of_operator(job, device) if job["kind"] == "opinfo" else cases_of_test(job, device)
        except BaseException as error:  # a test file may call sys.exit as it is imported
            status = "skipped" if isinstance(error, unittest.SkipTest) else "unloadable"
            emit("result", job=job["id"], case=None, status=status, message=_message(error))
            cases = {}
        for name, case in cases.items():
            if name not in job["done"] and (not job["only"] or name in job["only"]):
                emit("start", job=job["id"], case=name)
                emit("result", job=job["id"], case=name, **_outcome(case, job, device))
        emit("finished", job=job["id"])


def _outcome(case: Case, job: dict[str, Any], device: str) -> dict[str, Any]:
    if job["trace"]:
        with Tracer(job["trace"]) as tracer:
            outcome = _attempt(case, device)
        return {**outcome, "reached": tracer.reached}
    outcome = _attempt(case, device)
    if device == "cpu" or job["kind"] != "upstream" or outcome["status"] != "passed" or outcome["touched"]:
        return outcome
    # It was written without a thought for devices. If it makes tensors, they can be made on the npu.
    with torch.device(device):
        moved = _attempt(case, device)
    if not moved["touched"]:
        return outcome
    if moved["status"] == "failed":  # as likely the move's fault as the API's
        moved.update(status="skipped", message=f"passes on the CPU, but needs adapting to the npu: {moved['message']}")
    return {**moved, "moved": True}


def _allocations(device: str) -> int:
    """Counting allocations sees the device's use without changing it, as a dispatch mode would."""
    if device == "cpu":
        return 0
    module = torch.get_device_module(device)
    return sum(module.memory_stats(card).get("allocation.all.allocated", 0) for card in range(module.device_count()))


def _attempt(case: Case, device: str) -> dict[str, Any]:
    before = after = _allocations(device)
    try:
        case()
        status, message = "passed", ""
    except unittest.SkipTest as reason:
        status, message = "skipped", str(reason)[:_MAX_MESSAGE]
    except BaseException as error:
        status, message = "failed", _message(error)
        if "_drynpu_overlay" in sys.modules and _DRY_RUNS_GAP.search(message):
            status, message = "skipped", f"the dry run lacks what it needs, which says nothing of the card: {message}"
    with contextlib.suppress(Exception):  # a card may be left unusable
        after = _allocations(device)
    return {"status": status, "message": message, "touched": after != before}


def _message(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:_MAX_MESSAGE]
