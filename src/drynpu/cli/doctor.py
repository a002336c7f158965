"""`drynpu doctor`: what a dry run needs, whether this machine has it, and what to do if not."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

import click

from drynpu import __version__
from drynpu.activation import real_cards, vendor_package
from drynpu.cache import cache_folder, spare_folder, why_unwritable
from drynpu.errors import DrynpuError
from drynpu.native_build import device_library, find_compiler
from drynpu.settings import Settings, is_forced
from drynpu.torch_install import find_torch

_TRIAL = "import torch, torch_npu; assert (torch.ones(2, device='npu') + 1).sum().item() == 4"


class Result(NamedTuple):
    text: str
    status: str = "ok"


def _versions() -> Result:
    return Result(f"{__version__}, Python {platform.python_version()} on {platform.system()} {platform.machine()}")


def _torch() -> Result:
    torch = find_torch()
    found = f"{torch.version} in {torch.folder}"
    return Result(f"{found}\n{torch.untested_notice}", "note") if torch.untested_notice else Result(found)


def _compiler() -> Result:
    try:
        command = find_compiler()
    except DrynpuError as error:
        if device_library().find_in(cache_folder()):
            return Result(f"{error} The cached build serves until torch or drynpu changes.", "note")
        raise
    done = _run([*command, "--version"])
    if done.returncode:
        raise DrynpuError(f"{command[0]} --version fails. Set CXX to a working C++20 compiler.")
    version = done.stdout.partition("\n")[0]
    return Result(f"{command[0]}: {version}")


def _cache() -> Result:
    folder = cache_folder()
    if reason := why_unwritable(folder):
        return Result(
            f"{folder} cannot be written ({reason}), so new builds go to {spare_folder()}. "
            "Set DRYNPU_CACHE_DIR to a folder that you can write.",
            "note",
        )
    return Result(f"{folder} (DRYNPU_CACHE_DIR moves it; it is safe to delete)")


def _conflicts() -> Result:
    if (cards := real_cards()) and not is_forced():
        raise DrynpuError(f"this machine has an Ascend card ({cards[0]}). Use it, or set DRYNPU_FORCE=1 to simulate.")
    notes = []
    if vendor := vendor_package():
        notes.append(f"The vendor's torch_npu is in {vendor}. A dry run shadows it; there is nothing to do.")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        notes.append("TORCH_DEVICE_BACKEND_AUTOLOAD is off: programs have to import torch_npu, or unset it.")
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        notes.append(f"ASCEND_RT_VISIBLE_DEVICES is {visible!r}, which can hide cards. Unset it to see them all.")
    for backend in metadata.entry_points(group="torch.backends"):
        if backend.name != "torch_npu":
            notes.append(
                f"The torch backend {backend.name!r} loads with torch, which has room for one such device. "
                "If the trial fails, uninstall it or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
            )
    return Result("\n".join(notes), "note") if notes else Result("none")


def _trial() -> Result:
    device_library().ensure_built()
    done = _run([sys.executable, "-m", "drynpu", "run", sys.executable, "-c", _TRIAL])
    if done.returncode:
        last_line = done.stderr.strip().splitlines()[-2:][0]  # the summary follows it
        raise DrynpuError(f"computing on npu:0 failed with exit status {done.returncode}: {last_line}")
    return Result("the device library is built, and npu:0 computes")


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=300
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DrynpuError(f"cannot run {command[0]}: {error}") from None


def _report(title: str, check: Callable[[], Result]) -> bool:
    try:
        result = check()
    except DrynpuError as error:
        result = Result(str(error), "PROBLEM")
    label = click.style(f"{result.status:8}", fg={"ok": "green", "note": "yellow", "PROBLEM": "red"}[result.status])
    click.echo(f"{label}{title:11}" + result.text.replace("\n", "\n" + " " * 19))
    return result.status != "PROBLEM"


@click.command()
def doctor() -> None:
    """Check this machine, and try the device.

    The exit status is 1 if a dry run cannot work here.
    """
    checks = {
        "drynpu": _versions,
        "torch": _torch,
        "compiler": _compiler,
        "cache": _cache,
        "settings": lambda: Result(str(Settings.read())),
        "conflicts": _conflicts,
    }
    passed = [_report(title, check) for title, check in checks.items()]
    if not (all(passed) and _report("trial", _trial)):
        sys.exit(1)
