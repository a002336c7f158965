"""`PYTORCH_NPU_ALLOC_CONF`: the allocator's options, and the cap on each card's memory."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import NamedTuple

from drynpu import core
from drynpu.errors import say

_VARIABLE = "PYTORCH_NPU_ALLOC_CONF"
_MEDIUM_SEGMENT_MIB = 20

fractions: dict[int, float] = {}
state = SimpleNamespace(expandable=False)
out_of_memory_observers: list[Callable[[int, int], object]] = []  # of the card, and the bytes asked for


def set_fraction(card: int, fraction: float) -> None:
    core.native.set_memory_fraction(card, fraction)
    fractions[card] = fraction


class Options(NamedTuple):
    expandable: bool | None
    max_split_mib: float | None
    fraction: float | None

    @classmethod
    def parse(cls, text: str) -> Options:
        options = _parse(text)
        expandable = options.pop("expandable_segments", None)
        if expandable not in ("True", "False", None):
            raise ValueError(f"{_VARIABLE}: expandable_segments takes True or False, not {expandable!r}")
        max_split = _take_number(options, "max_split_size_mb", _MEDIUM_SEGMENT_MIB, 2**40)
        fraction = _take_number(options, "per_process_memory_fraction", 0, 1)
        if options:
            say(f"{_VARIABLE}: not modelled, so memory statistics may differ from the card's: {', '.join(options)}")
        return cls(None if expandable is None else expandable == "True", max_split, fraction)

    def apply(self, cards: Iterable[int]) -> None:
        if self.expandable is not None:
            state.expandable = self.expandable
        max_split = -1 if self.max_split_mib is None else int(self.max_split_mib * 2**20)
        for card in cards:
            core.native.configure_allocator(card, state.expandable, max_split)
            if self.fraction is not None:
                set_fraction(card, self.fraction)


def apply_from_environment(cards: Iterable[int]) -> None:
    Options.parse(os.environ.get(_VARIABLE, "")).apply(cards)


def _parse(text: str) -> dict[str, str]:
    # A value in brackets is a list, with commas of its own.
    items = re.findall(r"(?:\[[^\]]*\]|[^,])+", re.sub(r"\s", "", text))
    if malformed := next((item for item in items if ":" not in item), None):
        raise ValueError(f"{_VARIABLE}: {malformed!r} is not of the form option:value")
    return dict(item.split(":", 1) for item in items)


def _take_number(options: dict[str, str], name: str, lowest: int, highest: int) -> float | None:
    if (text := options.pop(name, None)) is None:
        return None
    if not (re.fullmatch(r"\d+\.?\d*|\.\d+", text) and lowest <= float(text) <= highest):
        raise ValueError(f"{_VARIABLE}: {name} takes a number from {lowest} to {highest}, not {text!r}")
    return float(text)
