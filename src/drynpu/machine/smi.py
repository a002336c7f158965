"""`npu-smi info`, in the forms that frameworks parse.

The layouts are from public reports (1Panel-dev/1Panel 9472, vllm-project/vllm-ascend 2035) and from the parsers of verl
and vllm-ascend. As on a server, it lists every card, whatever ASCEND_RT_VISIBLE_DEVICES hides.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple, NoReturn

from drynpu.errors import BAD_INPUT, DrynpuError
from drynpu.machine import usage
from drynpu.machine.acl import machine
from drynpu.settings import Settings

DRIVER_VERSION = "26.0.rc2"  # as in vllm-project/vllm-ascend 12980
_NOTICE = "This machine is simulated by drynpu, on the CPU."
_WIDTH = 96

Fields = dict[str, object]


class Card(NamedTuple):
    """What torch calls a device. npu-smi calls it a chip, and the board that holds it an NPU."""

    id: int
    board: int
    chip: int
    holders: list[usage.Holder]

    @property
    def bus(self) -> str:
        return f"FFFF:{self.id + 1:02X}:00.0"  # in a domain of its own, so that it names no device of the host's


class Smi:
    def __init__(self, settings: Settings) -> None:
        self.capacity = settings.memory >> 20
        self.model, self.per_board = settings.chip.model, settings.chip.per_board
        holders = usage.holders()
        self.cards = [
            Card(card, *divmod(card, self.per_board), [holder for holder in holders if holder.card == card])
            for card in range(settings.devices)
        ]
        self.boards = [list(cards) for _, cards in groupby(self.cards, lambda card: card.board)]
        # An A3 is called Ascend910, and its number is shown apart.
        family, _, self.number = self.model.partition("_")
        self.name = f"Ascend{family}" if self.number else family

    def used(self, card: Card) -> int:
        return min(sum(holder.reserved for holder in card.holders) >> 20, self.capacity)

    def overview(self) -> Iterator[str]:
        def row(*cells: object) -> str:
            widths = (26, 14, 51) if len(cells) == 3 else (26, 14, 25, 24)
            return "".join(f"| {cell!s:{width}}" for cell, width in zip(cells, widths, strict=True)) + "|"

        edge = f"+{'-' * _WIDTH}+"
        thin, thick = (f"+{line * 27}+{line * 15}+{line * 52}+" for line in "-=")
        yield from (edge, f"| {f'npu-smi {DRIVER_VERSION:25}Version: {DRIVER_VERSION}':{_WIDTH - 1}}|", thin)
        yield row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)")
        yield row("Chip  Phy-ID" if self.number else "Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)")
        for card in self.cards:
            yield edge if card.chip else thick
            yield row(f"{card.board:<6}{self.name}", "OK", f"{'-' if card.chip else '0.0':12}{0:<18}0    / 0")
            memory = f"{0:<12}{'0    / 0':18}{self.used(card):<5}/ {self.capacity}"
            yield row(f"{card.chip:<6}{card.id if self.number else ''}", card.bus, memory)
        yield from (thick, thin, row("NPU     Chip", "Process id", "Process name", "Process memory(MB)"), thick)
        for cards in self.boards:
            rows = [
                row(f"{card.board:<8}{card.chip}", holder.pid, holder.name, holder.reserved >> 20)
                for card in cards
                for holder in card.holders
            ]
            yield from rows or [f"| {f'No running processes found in NPU {cards[0].board}':{_WIDTH - 1}}|"]
            yield thick
        yield _NOTICE

    def listing(self) -> Iterator[str]:
        boards: list[Fields] = [{"NPU ID": cards[0].board, "Chip Count": len(cards)} for cards in self.boards]
        return _blocks([{"Total Count": len(self.boards)}, *boards])

    def mapping(self) -> Iterator[str]:
        def row(board: object, chip: object, card: object, physical: object, name: str) -> str:
            cells = (board, chip, card, physical) if self.number else (board, chip, card)
            return "\t" + "".join(f"{cell!s:31}" for cell in cells) + name

        yield row("NPU ID", "Chip ID", "Chip Logic ID", "Chip Phy-ID", "Chip Name")
        for cards in self.boards:
            name = self.name if self.number else f"Ascend {self.name}"
            yield from (row(card.board, card.chip, card.id, card.id, name) for card in cards)
            yield row(cards[0].board, self.per_board, "-", "-", "Mcu")
        print(_NOTICE, file=sys.stderr)  # a reader takes each line of this table for a chip

    def topology(self) -> Iterator[str]:
        """With no column for the CPUs near each card: any is as near as another."""
        names = [f"NPU{card.id}" for card in self.cards]
        yield "".join(f"{cell:11}" for cell in ["", *names]).rstrip()
        for own in names:
            yield "".join(f"{cell:11}" for cell in [own, *("X" if name == own else "HCCS" for name in names)]).rstrip()
        yield from ("", "Legend:", "", "  X    = Self", "  HCCS = Connection traversing HCCS.", "", _NOTICE)

    def query(self, kind: str, board: int | None, chip: int | None) -> Iterator[str]:
        if board is None:
            raise DrynpuError(f"-t {kind} needs a card. Give -i, as in: npu-smi info -t {kind} -i 0")
        if not 0 <= board < len(self.boards):
            raise DrynpuError(f"Invalid card id {board}: there are {len(self.boards)}. --devices sets their number.")
        cards = [card for card in self.boards[board] if chip in (None, card.chip)]
        if not cards:
            raise DrynpuError(f"Invalid chip id {chip}: card {board} has {len(self.boards[board])}.")
        whole: Fields = {"NPU ID": board, "Chip Count": len(cards)}
        if kind == "board" and chip is None:
            return _blocks([{**whole, "Software Version": DRIVER_VERSION, "PCIe Bus Info": cards[0].bus}])
        chips = [{**_QUERIES[kind](self, card), "Chip ID": card.chip} for card in cards]
        return _blocks([whole, *chips] if chip is None else [{"NPU ID": board, **chips[0]}])

    def board(self, card: Card) -> Fields:
        kind: Fields = {"NPU Name": self.number} if self.number else {"Chip Type": "Ascend"}
        return {**kind, "Chip Name": self.name, "PCIe Bus Info": card.bus}

    def health(self, card: Card) -> Fields:
        return {"Health": "OK"}

    def memory(self, card: Card) -> Fields:
        return {"DDR Capacity(MB)": 0, "HBM Capacity(MB)": self.capacity}

    def usages(self, card: Card) -> Fields:
        rate = 100 * self.used(card) // self.capacity
        return {**self.memory(card), "HBM Usage Rate(%)": rate, "Aicore Usage Rate(%)": 0}


_QUERIES: dict[str, Callable[[Smi, Card], Fields]] = {
    query.__name__: query for query in (Smi.board, Smi.health, Smi.memory, Smi.usages)
}
_FORMS = f"info, info -l, info -m, info -t topo, info -t {'|'.join(_QUERIES)} -i CARD [-c CHIP], and -v"


def _blocks(blocks: Iterable[Fields]) -> Iterator[str]:
    for fields in blocks:
        yield from (f"\t{name:31}: {value}" for name, value in fields.items())
        yield ""
    yield f"\t{'Origin':31}: simulated by drynpu"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DrynpuError(f"{message}. It has these forms: {_FORMS}.")


def answer(arguments: list[str]) -> Iterable[str]:
    parser = _Parser(prog="npu-smi", description=_NOTICE, epilog=f"The forms: {_FORMS}.")
    parser.add_argument("command", nargs="?", choices=["info"])
    form = parser.add_mutually_exclusive_group()
    form.add_argument("-v", action="store_true", help="the version")
    form.add_argument("-l", action="store_true", help="list the cards")
    form.add_argument("-m", action="store_true", help="map cards and chips to device ids")
    form.add_argument("-t", choices=[*_QUERIES, "topo"], help="what to show")
    parser.add_argument("-i", type=int, metavar="CARD")
    parser.add_argument("-c", type=int, metavar="CHIP")
    given = parser.parse_args(arguments)
    if given.v:
        return [f"npu-smi version: {DRIVER_VERSION}", _NOTICE]
    if not given.command:
        parser.error("give a command")
    if not given.t and (given.i, given.c) != (None, None):
        parser.error("-i and -c go with -t")
    smi = Smi(machine())
    if given.t:
        return smi.topology() if given.t == "topo" else smi.query(given.t, given.i, given.c)
    return smi.listing() if given.l else smi.mapping() if given.m else smi.overview()


def main() -> None:
    try:
        print("\n".join(answer(sys.argv[1:])), flush=True)
    except DrynpuError as error:
        print(f"npu-smi (simulated by drynpu): {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except BrokenPipeError:  # as with `| head`
        os._exit(0)
