"""`drynpu run`: start a program with the device."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

import click

from drynpu.activation import prepare_environment
from drynpu.ascend.chips import CHIPS, DEFAULT_CHIP
from drynpu.errors import DrynpuError
from drynpu.settings import Settings
from drynpu.torch_install import is_torch_installed

_MODELS = ", ".join(chip.model for chip in CHIPS)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--chip", metavar="CHIP", help=f"One of {_MODELS}. [default: {DEFAULT_CHIP}; env: DRYNPU_CHIP]")
@click.option("--devices", metavar="N", help="The number of cards. [default: 1; env: DRYNPU_DEVICES]")
@click.option("--memory", metavar="SIZE", help="Each card's memory, as 8GiB. [default: the chip's; env: DRYNPU_MEMORY]")
@click.option("--force", is_flag=True, help="Simulate even on a machine that has a card. [env: DRYNPU_FORCE]")
@click.option("-m", "is_module", is_flag=True, help="The target is a Python module.")
@click.argument("target", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT.py | -m MODULE | COMMAND) [ARGS]...")
def run(
    chip: str | None, devices: str | None, memory: str | None, force: bool, is_module: bool, target: tuple[str, ...]
) -> None:
    """Run a program with a simulated npu device.

    Everything after the target belongs to the target. Its child processes get the device too.
    """
    settings = Settings.read(chip, devices, memory)
    if not target:
        raise DrynpuError("nothing to run. Give a script, -m MODULE or a command, as in: drynpu run train.py")
    command = [sys.executable, "-m", *target] if is_module else _command_for(*target)
    # A command may belong to another environment, whose torch then gets its own build.
    prepare_environment(settings, force, build=command[0] == sys.executable or is_torch_installed())
    _become(command)


def _command_for(name: str, *arguments: str) -> list[str]:
    path = Path(name)
    if path.suffix.lower() != ".py":
        # Ours come second, for an environment that was not activated.
        search = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        if program := shutil.which(name, path=search):
            return [program, *arguments]
    if os.path.isfile(path) or os.path.isfile(path / "__main__.py"):
        if path.suffix == ".sh":
            raise DrynpuError(f"{name} is not executable. Run: drynpu run bash {name}")
        return [sys.executable, "--", name, *arguments]
    if os.path.isdir(path):
        raise DrynpuError(f"{name!r} is a folder with no __main__.py. Name the script in it.")
    if path.suffix.lower() == ".py":
        raise DrynpuError(f"script not found: {name!r} does not exist. Check the path and the working folder.")
    raise DrynpuError(f"command not found: {name!r} is neither a file nor on PATH. For a Python module, use -m.")


def _become(command: list[str]) -> None:
    """Replace this process, so that streams, signals and the exit status are the target's own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        raise DrynpuError(f"cannot start {command[0]}: {error.strerror}. Check its first line, the #!.") from None
