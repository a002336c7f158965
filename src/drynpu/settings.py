"""The simulated machine: its chip, cards, memory and torch_npu. Child processes get it through the environment."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from drynpu.ascend.chips import DEFAULT_CHIP, Chip, find_chip
from drynpu.ascend.releases import NEWEST, Release, find_release
from drynpu.errors import DrynpuError

MAX_CARDS = 32  # kMaxCards in the native core
MIN_MEMORY = 2 * 2**20  # the allocator's smallest segment
MAX_MEMORY = 16 * 2**40

_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:(?P<unit>[kmgt])i?)?b?", re.IGNORECASE)
_T = TypeVar("_T")


def bytes_in(text: str) -> int | None:
    """From `8GiB`, `8G`, `8 gb` or a plain number. Units are binary, as on the card."""
    if not (match := _SIZE.fullmatch(text)):
        return None
    exponent = "kmgt".index(match["unit"].lower()) + 1 if match["unit"] else 0
    return int(Decimal(match["number"]) * 1024**exponent)


def parse_size(text: str) -> int:
    if (size := bytes_in(text)) is None:
        raise DrynpuError(f"{text!r} is not a memory size. Give a number and a unit, such as 8GiB or 512MiB.")
    if not MIN_MEMORY <= size <= MAX_MEMORY:
        raise DrynpuError(
            f"a card with {text!r} of memory ({size} bytes) makes no sense. "
            "Give a size from 2MiB to 16TiB, with its unit, such as 8GiB."
        )
    return size


def _parse_count(text: str) -> int:
    if not (re.fullmatch(r"\d{1,9}", text) and 1 <= int(text) <= MAX_CARDS):
        raise DrynpuError(f"{text!r} is not a number of devices. Give a whole number from 1 to {MAX_CARDS}.")
    return int(text)


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise DrynpuError(f"{text!r} is neither on nor off. Give 1 or 0.")
    return text.lower() in ("1", "true", "yes", "on")


def choose(given: object, variable: str, parse: Callable[[str], _T]) -> _T | None:
    """The argument, or else its environment variable."""
    # NFKC reads the full-width digits and letters that a Chinese keyboard types.
    text = unicodedata.normalize("NFKC", os.environ.get(variable, "") if given is None else str(given)).strip()
    if given is not None:
        return parse(text)
    try:
        return parse(text) if text else None
    except DrynpuError as error:
        raise DrynpuError(f"{variable}: {error}") from None


def _recording(given: str | os.PathLike[str] | None) -> Path | None:
    if given == "":
        raise DrynpuError("--recording needs the name of a file.")
    name = given or os.environ.get("DRYNPU_RECORDING")
    return Path(os.path.expanduser(name)).absolute() if name else None


def is_on(variable: str, given: bool = False) -> bool:
    return given or bool(choose(None, variable, _parse_switch))


def is_forced(force: bool = False) -> bool:
    """Whether to simulate even on a machine that has a card."""
    return is_on("DRYNPU_FORCE", force)


@dataclass(frozen=True)
class Settings:
    chip: Chip
    devices: int
    memory: int
    release: Release = NEWEST
    recording: Path | None = None

    @classmethod
    def read(
        cls,
        chip: str | None = None,
        devices: int | str | None = None,
        memory: int | str | None = None,
        torch_npu: str | None = None,
        recording: str | os.PathLike[str] | None = None,
    ) -> Settings:
        found = choose(chip, "DRYNPU_CHIP", find_chip) or find_chip(DEFAULT_CHIP)
        return cls(
            found,
            choose(devices, "DRYNPU_DEVICES", _parse_count) or 1,
            choose(memory, "DRYNPU_MEMORY", parse_size) or found.memory,
            choose(torch_npu, "DRYNPU_TORCH_NPU", find_release) or NEWEST,
            _recording(recording),
        )

    def export(self) -> None:
        os.environ.update(
            DRYNPU_CHIP=self.chip.model, DRYNPU_DEVICES=str(self.devices), DRYNPU_TORCH_NPU=self.release.version
        )
        if self.recording:
            os.environ["DRYNPU_RECORDING"] = str(self.recording)
        # Left unset where it can be, so that a child that picks another chip gets that chip's memory.
        if self.memory == self.chip.memory:
            os.environ.pop("DRYNPU_MEMORY", None)
        else:
            os.environ["DRYNPU_MEMORY"] = str(self.memory)

    def __str__(self) -> str:
        release = "" if self.release == NEWEST else f", torch_npu {self.release.version}"
        return f"{self.devices} x {self.chip.name}, {self.memory / 2**30:.4g} GiB each{release}"
