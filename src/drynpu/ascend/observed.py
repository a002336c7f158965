"""What the vendor's runs on cards show of each operator's dtypes. For look-up: only the profile's rows refuse."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from drynpu.ascend.chips import DATA


class Seen(NamedTuple):
    accepted: list[str]
    refused: list[str]  # and a second source confirms it
    implied: list[str]  # it reaches a kernel that refuses the dtype
    unclear: list[str]  # its tests failed, perhaps for another cause
    reaches: list[str]  # the card's overloads


@cache
def _lines() -> list[str]:
    return (DATA / "observed.tsv").read_text(encoding="utf-8").splitlines()


def evidence() -> str:
    return _lines()[0].removeprefix("# ").partition(", by ")[0]


@cache
def _table() -> dict[str, Seen]:
    _, *rows = (line.split("\t") for line in _lines() if not line.startswith("#"))
    return {name: Seen(*(cell.split() for cell in cells)) for name, *cells in rows}


def of_overload(overload: str) -> Seen:
    return _table().get(f"aten::{overload}", Seen([], [], [], [], []))


def of_opinfos() -> dict[str, Seen]:
    """By the name in torch's operator database: the API's, without `torch.`, and then perhaps a variant's."""
    return {name: seen for name, seen in _table().items() if not name.startswith("aten::")}
