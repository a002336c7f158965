"""The worker's entry: `python start.py SETTINGS EVENTS`.

It reads a task from each line of its standard input, does it in a fork, and appends what happens as JSON lines. It
never uses the device itself, since a card does not survive a fork.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import platform
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

# Each is called with the task and a function that tells an event.
_TASKS = {
    "identify": "start.identify",
    "describe": "describe.describe_all",
    "tests": "cases.run_jobs",
    "examples": "examples.run_examples",
    "invent": "inventing.search.invent",
    "snippet": "snippets.run_snippet",
    "file": "files.run_file",
}


def _import_drynpu() -> None:
    """By its place: this Python may have no drynpu, or another one."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("drynpu", here.parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["drynpu"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["drynpu"])


def identify(task: dict[str, Any], emit: Any) -> None:
    import torch

    found = {
        "torch": torch.__version__.partition("+")[0],
        "torch_build": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": task["device"],
    }
    if task["device"] == "npu":
        vendor = importlib.import_module("torch_npu")
        if torch.ones(2, device="npu").cpu().tolist() != [1, 1]:
            raise RuntimeError("the npu does not hold its values")
        found |= {
            "simulated": task["simulated"] or "_drynpu_overlay" in sys.modules,
            "chip": vendor.npu.get_device_name(0),
            "torch_npu": vendor.__version__,
            "cann": getattr(torch.version, "cann", None),
        }
    emit("identified", **found)


def main(settings_file: str, events_file: str) -> None:
    _import_drynpu()
    settings = json.loads(Path(settings_file).read_text(encoding="utf-8"))
    tasks = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with open(events_file, "a", buffering=1, encoding="utf-8") as events:
        try:
            importlib.import_module("torch")
            if settings["device"] == "npu":
                importlib.import_module("torch_npu")
        except (Exception, SystemExit) as error:
            print(json.dumps({"event": "unfit", "message": str(error).removeprefix("drynpu: error: ")}), file=events)
            return
        from drynpu.consistency.worker import forking, sandbox

        def do(function: Any, task: dict[str, Any], emit: forking.Emit) -> None:
            sandbox.move_to_new_folder(settings["scratch"])
            function(task, emit)

        sandbox.enter(settings["scratch"])
        for line in tasks:
            task = {**json.loads(line), **settings}
            module, _, name = _TASKS[task["task"]].rpartition(".")
            function = getattr(importlib.import_module(f"drynpu.consistency.worker.{module}"), name)
            forking.may_import_ahead = task["import_ahead"]
            if task["import_ahead"] and "torch.testing" not in task["module"]:  # those change torch's settings
                with contextlib.suppress(Exception):
                    importlib.import_module(task["module"])
            if not forking.can_fork():
                print(json.dumps({"event": "spent"}), file=events)
                return
            for event in forking.forked(partial(do, function, task), task["seconds"], tasks.fileno()):
                print(json.dumps(event), file=events)
            print(json.dumps({"event": "end"}), file=events)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
