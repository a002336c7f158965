"""The options of a dry run, declared once for `drynpu run`, `pytest --drynpu` and the variables.

To add one, add a row here and a parameter of that name to the reader of its part.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from drynpu.ascend.chips import CHIPS, DEFAULT_CHIP

PYTEST_PREFIX = "--drynpu-"
PREFIX_VARIABLE = "DRYNPU_OPTION_PREFIX"  # how the entry point spells an option, for hints

# Read by Settings.read, activation.prepare_environment, Policy.read, Reporting and Sizing.read.
Part = Literal["machine", "activation", "policy", "reporting", "sizing"]


class Option(NamedTuple):
    part: Part
    name: str
    metavar: str  # none for a switch
    help: str
    repeats: bool = False

    @property
    def variable(self) -> str:
        return f"DRYNPU_{self.name.upper()}"

    def flag(self, prefix: str = "--") -> str:
        return prefix + self.name.replace("_", "-")


_MODELS = ", ".join(chip.model for chip in CHIPS)
OPTIONS = (
    Option("machine", "chip", "CHIP", f"One of {_MODELS}; by default {DEFAULT_CHIP}."),
    Option("machine", "devices", "N", "The number of cards; by default 1."),
    Option("machine", "memory", "SIZE", "Each card's memory, as 8GiB; by default the chip's."),
    Option("machine", "torch_npu", "VERSION", "A release of torch_npu, by pip's version; by default the newest."),
    Option("machine", "recording", "FILE", "Follow a card's own answers, as `drynpu record` wrote them."),
    Option("activation", "force", "", "Simulate even on a machine that has a card."),
    Option("policy", "allow", "RULE", "Turn a rule off. Repeatable.", repeats=True),
    Option("policy", "keep_going", "", "Record refusals and carry on; then exit with 1."),
    Option("reporting", "fail_on", "RULE", "Exit with 1 if a rule is met; `note` is any. Repeatable.", repeats=True),
    Option("reporting", "require_npu", "", "Exit with 1 if nothing was computed on the device."),
    Option("reporting", "baseline", "REPORT.json", "Accept the findings of an earlier report."),
    Option("reporting", "report", "FILE", "Write a .json or .html report. Repeatable.", repeats=True),
    Option("reporting", "format", "text|github", "How to print findings."),
)
# For `drynpu run` alone: a test of values has no use for them.
SIZING_OPTIONS = (
    Option("sizing", "shapes_only", "", "Keep no data in large tensors, to learn whether a real-size job fits."),
    Option("sizing", "hollow_from", "SIZE", "The size from which a tensor keeps no data; by default 64KiB."),
    Option("sizing", "as_rank", "R/N", "Run one process as rank R of N, with shapes only."),
    Option("sizing", "steps", "N", "Stop the job after N optimizer steps."),
)
_FLAGS = re.compile(rf"(?<![\w-])--({'|'.join(option.flag('') for option in OPTIONS)})(?![\w-])")


def given_for(part: Part, values: Mapping[str, Any]) -> dict[str, Any]:
    names = [option.name for option in (*OPTIONS, *SIZING_OPTIONS) if option.part == part]
    return {name: values[name] for name in names if name in values}


def variables_of(part: Part) -> list[str]:
    return [option.variable for option in (*OPTIONS, *SIZING_OPTIONS) if option.part == part]


def spelled(hint: str) -> str:
    """With each option as the entry point of this run takes it."""
    return _FLAGS.sub(lambda flag: os.environ.get(PREFIX_VARIABLE, "--") + flag[1], hint)
