"""The `drynpu` command."""

from __future__ import annotations

from typing import Any

import click

from drynpu import __version__
from drynpu.cli.consistency import audit, check, support, verify
from drynpu.cli.doctor import doctor
from drynpu.cli.record import record
from drynpu.cli.rules import rules
from drynpu.cli.run import run
from drynpu.cli.scan import scan
from drynpu.cli.weights import weights
from drynpu.errors import BAD_INPUT, DrynpuError, say


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DrynpuError as error:
            say(f"error: {error}")
            ctx.exit(BAD_INPUT)


@click.group(
    cls=_Commands,
    commands=[run, weights, scan, doctor, rules, record, audit, support, check, verify],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="drynpu")
def main() -> None:
    """A dry run for the Ascend NPU, on any machine. Not affiliated with Huawei."""
