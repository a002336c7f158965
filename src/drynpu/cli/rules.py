"""`drynpu rules`: what a dry run checks, and why it believes that."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from drynpu.ascend.profile import Profile
from drynpu.ascend.rules import RULES, Rule
from drynpu.cli.options import as_click
from drynpu.options import OPTIONS
from drynpu.settings import Settings

if TYPE_CHECKING:
    from drynpu.rules.lookup import Entry


def _summary(rule: Rule) -> str:
    return re.sub(r"\{(\w+)\}", r"<\1>", rule.summary.replace("{brief}", "the card is out of memory"))


def _described(rule: Rule) -> dict[str, str]:
    fields = {name: getattr(rule, name) for name in ("name", "severity", "basis", "evidence", "cure")}
    return fields | {"summary": _summary(rule)}


def _rule_lines(rule: Rule) -> Iterator[str]:
    yield f"{click.style(rule.name, bold=True)} ({rule.severity}): {_summary(rule)}"
    yield f"    basis: {rule.basis} ({rule.evidence})\n    cure: {rule.cure}"


def _entry_lines(entry: Entry) -> Iterator[str]:
    yield click.style(", ".join(entry.names), bold=True)
    if entry.reaches:
        yield f"  a composite, which reaches {', '.join(name.removeprefix('aten::') for name in entry.reaches)}"
    for dtype, known in entry.dtypes.items():
        notes = [known.rule and f"[{known.rule}]", known.argument and f"in {known.argument}:", known.evidence]
        yield f"  {dtype:16} {known.verdict:9} {' '.join(filter(None, notes))}".rstrip()
    for check in entry.checks:
        yield f"  {check.severity} [{check.rule}] {check.when} ({check.evidence})"


@click.command(params=[as_click(option) for option in OPTIONS if option.name == "chip"])
@click.argument("operator", required=False)
@click.option("--format", "form", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
def rules(operator: str | None, form: str, chip: str | None) -> None:
    """List the rules, each with its basis; or what the card does with OPERATOR, dtype by dtype.

    OPERATOR is a name such as torch.max, Tensor.add_, aten::max.dim, F.linear or npu_rms_norm.

    An error is refused as the card refuses it, and a note is only reported. `drynpu run --allow RULE` turns one off.
    """
    if operator is None:
        report: dict[str, object] = {"rules": list(map(_described, RULES.values()))}
        text = "\n".join(line for rule in RULES.values() for line in _rule_lines(rule))
    else:
        from drynpu.cli.operators import look_up  # it imports torch

        entries = look_up(Profile.load(Settings.read(chip).chip.family), operator)
        report = {"operator": operator, "entries": list(map(asdict, entries))}
        text = "\n\n".join("\n".join(_entry_lines(entry)) for entry in entries)
    click.echo(json.dumps({"version": 1, **report}, indent=2) if form == "json" else text)
