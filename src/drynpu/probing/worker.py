"""Makes a recording's calls. It runs on cards, so it imports nothing of the simulated device."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import resource
import signal
import sys
import zlib
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any, NoReturn

from drynpu.recording import catalogue
from drynpu.recording.catalogue import Trial
from drynpu.recording.file import WORDS
from drynpu.recording.journal import Journal
from drynpu.recording.outcomes import RAN
from drynpu.recording.session import NO_DEVICE

_NOTICE = re.compile(r"The operator '(?:aten::)?([\w:.]+)' [^\n]*fall back to run on the CPU")
_NONE_FOUND = (
    "found no npu to record ({}). On a card's machine, use the Python that has torch_npu, and source CANN's "
    "set_env.sh first. To try the command without a card: drynpu run drynpu record -o FILE"
)


def _leave(status: int, message: str = "") -> NoReturn:
    """At once: a spoilt device may hang in its own clean-up."""
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def _identity() -> dict[str, Any]:
    torch, vendor = sys.modules["torch"], sys.modules["torch_npu"]
    native = importlib.import_module("torch_npu._C")

    def option_is_on(name: str) -> bool | None:
        return {b"enable": True, b"disable": False}.get(native._npu_getOption(name))

    questions: dict[str, Callable[[], Any]] = {
        "chip": lambda: vendor.npu.get_device_name(),
        "driver": lambda: vendor.npu.utils.get_cann_version("DRIVER"),
        "cann": lambda: vendor.npu.utils.get_cann_version("CANN"),
        "torch": lambda: str(torch.__version__),
        "torch_npu": lambda: vendor.__version__,
        "jit_compile": lambda: not vendor.npu.is_jit_compile_false(),
        "allow_internal_format": lambda: option_is_on("ALLOW_INTERNAL_FORMAT"),
        "level": lambda: int(getattr(vendor.npu, "_get_deterministic_level", int)()),
    }
    machine: dict[str, Any] = dict.fromkeys(("chip", "driver", "cann", "torch", "torch_npu"), "")
    for name, ask in questions.items():
        with contextlib.suppress(Exception):  # an older release cannot answer all
            if (answer := ask()) is not None and re.fullmatch(WORDS, str(answer)):
                machine[name] = answer
    # By the package that computes. npu-smi, acl and the toolkit's files prove nothing, since a dry run has them too.
    is_real = isinstance(native.__loader__, ExtensionFileLoader) and "drynpu.core" not in sys.modules
    return {"simulated": not is_real, "machine": machine, "calls": zlib.crc32(catalogue.FILE.read_bytes())}


def main(task: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        importlib.import_module("torch")
        importlib.import_module("torch_npu")
    except Exception as error:
        cause = error.__cause__ or error  # torch wraps the failure of a backend that it loads
        _leave(NO_DEVICE, _NONE_FOUND.format(str(cause).strip().partition("\n")[0]))
    from drynpu.probing import trials

    if fault := trials.canary():
        if task["identity"]:  # it has worked before, and may yet recover from the last worker's death
            _leave(1, fault)
        _leave(NO_DEVICE, _NONE_FOUND.format(fault))
    journal, identity = Journal(Path(task["journal"])), _identity()
    if not task["identity"]:
        journal.identify(identity)
    elif task["identity"] != identity:
        message = f"{journal.path} is from another device or other versions. Go on there, or delete it to start again."
        _leave(NO_DEVICE, message)
    with open(task["log"], encoding="utf-8", errors="replace") as log:
        noticed: set[str] = set()  # the card says only once, on stderr, that an overload runs on the host
        for trial in map(Trial._make, task["trials"]):
            if os.getppid() != task["parent"]:
                break
            signal.alarm(int(task["timeout"]) + 30)  # in case the parent is gone by then
            journal.begin(trial)
            outcome = trials.make(trial)
            noticed.update(_NOTICE.findall(log.read()))
            if outcome and trials.went_to_host(trial.operator, noticed):
                outcome["host"] = True
            if outcome and outcome["outcome"] != RAN and trials.canary():
                outcome["poisoned"] = True
            journal.end(trial, outcome)
            if outcome.get("poisoned"):
                break
    _leave(0)
