"""`drynpu run`: start a program with the device."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import click

from drynpu.activation import prepare_environment
from drynpu.ascend.chips import CHIPS, DEFAULT_CHIP
from drynpu.cli.supervise import exit_as, supervise
from drynpu.errors import DrynpuError
from drynpu.findings.collection import Collection
from drynpu.findings.policy import Policy
from drynpu.settings import Settings
from drynpu.torch_install import is_torch_installed

_MODELS = ", ".join(chip.model for chip in CHIPS)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--chip", metavar="CHIP", help=f"One of {_MODELS}. [default: {DEFAULT_CHIP}; env: DRYNPU_CHIP]")
@click.option("--devices", metavar="N", help="The number of cards. [default: 1; env: DRYNPU_DEVICES]")
@click.option("--memory", metavar="SIZE", help="Each card's memory, as 8GiB. [default: the chip's; env: DRYNPU_MEMORY]")
@click.option("--force", is_flag=True, help="Simulate even on a machine that has a card. [env: DRYNPU_FORCE]")
@click.option("--allow", metavar="RULE", multiple=True, help="Turn a rule off. Repeatable. [env: DRYNPU_ALLOW]")
@click.option("--keep-going", is_flag=True, help="Record refusals and carry on; exit with 1. [env: DRYNPU_KEEP_GOING]")
@click.option(
    "--report", "reports", metavar="FILE", multiple=True, help="Write a .json or .html report. [env: DRYNPU_REPORT]"
)
@click.option("--format", "output_format", metavar="text|github", help="How to print findings. [env: DRYNPU_FORMAT]")
@click.option("-m", "is_module", is_flag=True, help="The target is a Python module.")
@click.argument("target", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT.py | -m MODULE | COMMAND) [ARGS]...")
def run(
    chip: str | None,
    devices: str | None,
    memory: str | None,
    force: bool,
    allow: tuple[str, ...],
    keep_going: bool,
    reports: tuple[str, ...],
    output_format: str | None,
    is_module: bool,
    target: tuple[str, ...],
) -> None:
    """Run a program with a simulated npu device.

    Everything after the target belongs to the target. Its child processes get the device too.
    """
    settings, policy = Settings.read(chip, devices, memory), Policy.read(allow, keep_going)
    collection = Collection(reports, output_format)
    if not target:
        raise DrynpuError("nothing to run. Give a script, -m MODULE or a command, as in: drynpu run train.py")
    command = [sys.executable, "-m", *target] if is_module else _command_for(*target)
    # A command may belong to another environment, whose torch then gets its own build.
    prepare_environment(settings, force, build=command[0] == sys.executable or is_torch_installed())
    policy.export()
    collection.start()
    try:
        status = supervise(command)
    finally:
        report = collection.finish()
    status = status or int(report.kept_going)
    try:
        collection.write(report, target, status, str(settings))
    finally:
        with contextlib.suppress(OSError):  # nobody is reading any more
            click.echo("\n".join(collection.lines(report)), err=True)
    exit_as(status)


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
