"""`drynpu rules`: what a dry run checks, and why it believes that."""

from __future__ import annotations

import re

import click

from drynpu.ascend.rules import RULES


@click.command()
def rules() -> None:
    """List the rules, each with its basis.

    An error is refused as the card refuses it, and a note is only reported. `drynpu run --allow RULE` turns one off.
    """
    for rule in RULES.values():
        summary = re.sub(r"\{(\w+)\}", r"<\1>", rule.summary.replace("{brief}", "the card is out of memory"))
        click.echo(f"{click.style(rule.name, bold=True)} ({rule.severity}): {summary}")
        click.echo(f"    basis: {rule.basis} ({rule.evidence})\n    cure: {rule.cure}")
