"""How much of a job is run, to learn whether it fits. Child processes get it through the environment."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import cache

from drynpu.errors import DrynpuError
from drynpu.settings import bytes_in, choose, is_on

HOLLOW_FROM = 64 * 2**10
_LEAST_HOLLOW, _MOST_HOLLOW = 64, 2**40  # below the first, a flag or a step's count would lose its value
MAX_RANKS = 4096
CARDS_IN_A_SERVER = 8


def _parse_threshold(text: str) -> int:
    if (size := bytes_in(text)) is None or not _LEAST_HOLLOW <= size <= _MOST_HOLLOW:
        raise DrynpuError(f"{text!r} is not a size for hollow tensors. Give one from 64 bytes to 1TiB, such as 64KiB.")
    return size


def _parse_steps(text: str) -> int:
    if not (re.fullmatch(r"\d{1,9}", text) and int(text)):
        raise DrynpuError(f"{text!r} is not a number of steps. Give a whole number from 1 up.")
    return int(text)


def _parse_rank(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})\s*/\s*(\d{1,9})", text)):
        raise DrynpuError(f"{text!r} is not a rank among others. Give the rank and their number, as in 0/8.")
    rank, ranks = map(int, match.groups())
    if not 1 <= ranks <= MAX_RANKS:
        raise DrynpuError(f"{text!r} has {ranks} ranks. Give from 1 to {MAX_RANKS}.")
    if rank >= ranks:
        raise DrynpuError(f"{text!r}: ranks count from 0, so the last of {ranks} is {ranks - 1}.")
    return rank, ranks


@dataclass(frozen=True)
class Sizing:
    hollow_from: int | None = None  # bytes, in a shapes-only run
    as_rank: tuple[int, int] | None = None  # and the number of ranks
    steps: int | None = None

    @property
    def shapes_only(self) -> bool:
        return self.hollow_from is not None

    @classmethod
    def read(
        cls,
        shapes_only: bool = False,
        hollow_from: str | None = None,
        as_rank: str | None = None,
        steps: str | None = None,
    ) -> Sizing:
        rank = choose(as_rank, "DRYNPU_AS_RANK", _parse_rank)
        threshold = choose(hollow_from, "DRYNPU_HOLLOW_FROM", _parse_threshold)
        # One rank alone cannot have true values.
        if is_on("DRYNPU_SHAPES_ONLY", shapes_only) or rank:
            threshold = threshold or HOLLOW_FROM
        elif hollow_from is not None:
            raise DrynpuError("--hollow-from needs --shapes-only.")
        else:
            threshold = None
        return cls(threshold, rank, choose(steps, "DRYNPU_STEPS", _parse_steps))

    def cards(self) -> int | None:
        """Of this rank's server, if the user names no number."""
        return min(self.as_rank[1], CARDS_IN_A_SERVER) if self.as_rank else None

    def export(self, cards: int) -> None:
        if self.shapes_only:
            os.environ.update(DRYNPU_SHAPES_ONLY="1", DRYNPU_HOLLOW_FROM=str(self.hollow_from))
        if self.as_rank:
            os.environ["DRYNPU_AS_RANK"] = "{}/{}".format(*self.as_rank)
            _export_as_torchrun(*self.as_rank, cards)
        if self.steps:
            os.environ["DRYNPU_STEPS"] = str(self.steps)


def _export_as_torchrun(rank: int, ranks: int, cards: int) -> None:
    server, card = divmod(rank, cards)
    numbers = {
        "RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": card, "GROUP_RANK": server,
        "WORLD_SIZE": ranks, "ROLE_WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": min(cards, ranks - server * cards),
        "GROUP_WORLD_SIZE": -(-ranks // cards), "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0,
    }  # fmt: skip
    os.environ.update({name: str(number) for name, number in numbers.items()})
    # Programs insist on an address, and nothing connects to it.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", ROLE_NAME="default", TORCHELASTIC_RUN_ID="none")


@cache
def sizing() -> Sizing:
    """This process's; later changes to the environment are for its children."""
    return Sizing.read()
