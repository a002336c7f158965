"""`drynpu run`: start a program with the device."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import click

from drynpu.activation import prepare_environment
from drynpu.cli.options import as_click
from drynpu.cli.supervise import exit_as, supervise
from drynpu.errors import BAD_INPUT, DrynpuError
from drynpu.findings.collection import Collection
from drynpu.findings.policy import Policy
from drynpu.findings.reporting import Reporting
from drynpu.machine import folders
from drynpu.masking import mask_secrets
from drynpu.options import OPTIONS, PREFIX_VARIABLE, SIZING_OPTIONS, given_for
from drynpu.recording import layer
from drynpu.settings import Settings
from drynpu.sizing import Sizing
from drynpu.torch_install import is_torch_installed


@click.command(
    context_settings={"allow_interspersed_args": False}, params=list(map(as_click, OPTIONS + SIZING_OPTIONS))
)
@click.option("-m", "is_module", is_flag=True, help="The target is a Python module.")
@click.argument("target", nargs=-1, type=click.UNPROCESSED, metavar="(SCRIPT.py | -m MODULE | COMMAND) [ARGS]...")
def run(is_module: bool, target: tuple[str, ...], **values: Any) -> None:
    """Run a program with a simulated npu device.

    Everything after the target belongs to the target. Its child processes get the device too.
    """
    os.environ.pop(PREFIX_VARIABLE, None)
    script = [word for word in target if word.endswith(".py") and os.path.isfile(word)][:1]
    reporting = Reporting(target, target, script, recording=values["recording"], **given_for("reporting", values))
    sizing = Sizing.read(**given_for("sizing", values))
    if sizing.cards() and not os.environ.get("DRYNPU_DEVICES"):
        os.environ["DRYNPU_DEVICES"] = str(sizing.cards())
    settings, policy = Settings.read(**given_for("machine", values)), Policy.read(**given_for("policy", values))
    if not target:
        raise DrynpuError("nothing to run. Give a script, -m MODULE or a command, as in: drynpu run train.py")
    command = [sys.executable, "-m", *target] if is_module else _command_for(*target)
    # A command may belong to another environment, whose torch then gets its own build.
    build = command[0] == sys.executable or is_torch_installed()
    sizing.export(settings.devices)
    prepare_environment(settings, build=build, **given_for("activation", values))
    policy.export()
    collection = Collection(reporting, layer.in_use(settings))
    if reporting.files:
        collection.watch()
    try:
        status = supervise(command)
    except DrynpuError:
        collection.close()
        raise
    report, problems = collection.finish(status)
    with contextlib.suppress(OSError):  # nobody is reading any more
        click.echo("\n".join([*reporting.lines(report), *problems]), err=True)
    exit_as(report.exit_status or (BAD_INPUT if problems else 0))


def _command_for(name: str, *arguments: str) -> list[str]:
    path = Path(name)
    if path.suffix.lower() != ".py":
        # This Python's scripts come last, for an environment that was not activated.
        search = os.pathsep.join([str(folders.commands()), *os.get_exec_path(), sysconfig.get_path("scripts")])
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
    raise DrynpuError(
        f"command not found: {mask_secrets([name])[0]!r} is neither a file nor on PATH. For a Python module, use -m."
    )
