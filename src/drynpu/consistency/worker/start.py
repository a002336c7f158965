"""The worker's entry: `python start.py REQUEST EVENTS`. It reads a JSON request, and appends JSON lines."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any


def _import_drynpu() -> None:
    """By its place: this Python may have no drynpu, or another one."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location("drynpu", here.parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["drynpu"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["drynpu"])


def _environment(on_device: bool) -> dict[str, Any]:
    import torch

    found = {
        "torch": torch.__version__.partition("+")[0],
        "torch_build": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": "npu" if on_device else "cpu",
    }
    if not on_device:
        return found
    vendor = importlib.import_module("torch_npu")
    if (torch.ones(2, device="npu") + 1).sum().item() != 4:
        raise RuntimeError("the npu computes wrong values")
    return {
        **found,
        "simulated": "_drynpu_overlay" in sys.modules,
        "chip": vendor.npu.get_device_name(0),
        "torch_npu": vendor.__version__,
        "cann": getattr(torch.version, "cann", None),
    }


def main(request_file: str, events_file: str) -> None:
    _import_drynpu()
    request = json.loads(Path(request_file).read_text(encoding="utf-8"))
    events = os.open(events_file, os.O_WRONLY | os.O_APPEND)
    process = os.getpid()

    def emit(event: str, **fields: Any) -> None:
        if os.getpid() == process:  # a test may fork
            os.write(events, json.dumps({"event": event, **fields}).encode() + b"\n")

    try:
        emit("ready", **_environment(request["on_device"]))
    except (Exception, SystemExit) as error:
        emit("unfit", message=str(error).removeprefix("drynpu: error: "))
        return
    from drynpu.consistency.worker import cases, describe

    for name in request.get("describe", []):
        emit("described", name=name, **describe.describe(name, request.get("members", False)))
    cases.run_jobs(request, emit)
    emit("end")
    os._exit(0)  # a test may have left threads running


if __name__ == "__main__":
    main(*sys.argv[1:])
