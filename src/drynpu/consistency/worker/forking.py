"""Runs work in a fork, which starts with torch imported and takes its crashes, hangs and side effects with it."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator
from typing import Any

import torch

Emit = Callable[..., None]  # an event's kind, then its fields
Event = dict[str, Any]

# What is slow to import, and changes nothing by being imported. Once a fork has needed one, later forks start with it.
_SLOW_IMPORTS = ("sympy", "torch.fx.experimental.symbolic_shapes", "torch._dynamo", "torch.distributed.tensor")
may_import_ahead = True


def forked(work: Callable[[Emit], None], seconds: float, lifeline: int | None = None) -> Generator[Event]:
    """The work's events. The last is `died` if it crashed, or was silent for `seconds` or an event's own `seconds`.

    Given a `lifeline`, a pipe that the caller's parent holds open, the fork and all that it starts end with that.
    """
    reader, writer = os.pipe()
    gc.freeze()  # or a collection would copy every page
    child = os.fork()
    if not child:
        os.close(reader)
        _be_the_child(work, writer, leads=lifeline is not None)
    os.close(writer)
    status, pending, allowed, heard = None, b"", seconds, time.monotonic()
    try:
        while time.monotonic() < heard + allowed:
            ready = select.select([reader, *filter(None, [lifeline])], [], [], 0.1)[0]
            if lifeline in ready:
                sys.exit(1)
            if data := os.read(reader, 2**20) if ready else b"":
                *lines, pending = (pending + data).split(b"\n")
                for event in map(json.loads, lines):
                    if event["event"] == "end":
                        _import_ahead(event["imported"])
                        return
                    allowed = event.pop("seconds", allowed)
                    yield event
                    heard = time.monotonic()
            elif (ended := os.waitpid(child, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
                break
            elif ready:
                time.sleep(0.002)
        yield {"event": "died", "message": ending(status, allowed), "hung": status is None}
    finally:
        os.close(reader)
        if lifeline is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child, signal.SIGKILL)
        if status is None:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _be_the_child(work: Callable[[Emit], None], writer: int, leads: bool) -> None:
    process, write, dumps, leave = os.getpid(), os.write, json.dumps, os._exit

    def emit(event: str, **fields: Any) -> None:
        data = dumps({"event": event, **fields}).encode() + b"\n"
        while data and os.getpid() == process:  # a test may fork
            data = data[write(writer, data) :]

    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if leads:
            os.setpgid(0, 0)
        work(emit)
        emit("end", imported=[name for name in _SLOW_IMPORTS if name in sys.modules])
    except BaseException as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        emit("died", message=f"{type(error).__name__}: {error} ({os.path.basename(place.filename)}:{place.lineno})")
        emit("end", imported=[])
    finally:
        leave(0)  # a test may have left threads running


def _import_ahead(modules: list[str]) -> None:
    for name in modules if may_import_ahead else ():
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def can_fork() -> bool:
    """A card that has been used does not survive a fork."""
    return not (hasattr(torch, "npu") and torch.npu.is_initialized())


def ending(status: int | None, seconds: float) -> str:
    if status is None:
        return f"it hung, and was stopped after {seconds:g} s"
    return f"it crashed: {signal.strsignal(-status)}" if status < 0 else f"it ended the process, with status {status}"
