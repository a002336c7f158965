"""Which of PyTorch's APIs the vendor's docs list as supported, per product family and with which dtypes."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from drynpu.ascend.chips import find_chip
from drynpu.errors import DrynpuError

FAMILIES = ("A2", "A3", "950DT")
TABLE_FILE = Path(__file__).with_name("support.tsv")
_COLUMNS = ("api", "releases", "npu_name", "page", *FAMILIES, "restrictions")


@dataclass(frozen=True)
class Restriction:
    """A note of the page. The bundled table holds its kind and the names and figures in it, and not its sentence."""

    kind: str
    terms: tuple[str, ...] = ()
    families: tuple[str, ...] = FAMILIES
    text: str = field(default="", compare=False)


@dataclass
class Listing:
    api: str
    page: str
    supported: dict[str, bool] = field(default_factory=dict)  # a family that is left out is unverified
    dtypes: dict[str, list[str]] = field(default_factory=dict)
    npu_name: str = ""  # what a torch.cuda API is called on the card
    restrictions: list[Restriction] = field(default_factory=list)


@dataclass
class SupportTable:
    source: str
    listings: list[Listing]
    release: str = ""  # of torch, as 2.7; empty if the pages do not say


def as_tsv(tables: Iterable[SupportTable]) -> str:
    """A line of credit for each release, then a row for each API and the releases that say the same of it."""

    def answer(listing: Listing, family: str) -> str:
        if family not in listing.supported:
            return ""
        return " ".join(["yes", *listing.dtypes.get(family, [])]) if listing.supported[family] else "no"

    credits, releases = [], defaultdict(list)
    for table in tables:
        credits.append(f"# {table.release}: {table.source}\n")
        for one in table.listings:
            notes = "; ".join(" ".join([r.kind, "+".join(r.families), *r.terms]) for r in one.restrictions)
            row = (one.api, one.npu_name, one.page, *(answer(one, family) for family in FAMILIES), notes)
            releases[row].append(table.release)
    rows = sorted((api, " ".join(listed), *rest) for (api, *rest), listed in releases.items())
    return "".join(credits + ["\t".join(row) + "\n" for row in [_COLUMNS, *rows]])


def _listing(cells: list[str]) -> Listing:
    api, _, npu_name, page, *families, notes = cells
    stated = {family: cell.split() for family, cell in zip(FAMILIES, families, strict=True) if cell}
    supported = {family: words[0] == "yes" for family, words in stated.items()}
    dtypes = {family: words[1:] for family, words in stated.items() if words[1:]}
    parts = [note.split() for note in notes.split("; ") if note]
    restrictions = [Restriction(kind, tuple(terms), tuple(chips.split("+"))) for kind, chips, *terms in parts]
    return Listing(api, page, supported, dtypes, npu_name, restrictions)


def nearest_release(releases: Iterable[str], torch_version: str) -> str:
    """Torch's own, else the newest before it, else the oldest. With no version, the newest."""

    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    ordered = sorted(releases, key=numbers)
    return [ordered[0], *(one for one in ordered if not torch_version or numbers(one) <= numbers(torch_version))][-1]


@cache
def bundled_table(torch_version: str = "") -> SupportTable:
    lines = TABLE_FILE.read_text(encoding="utf-8").splitlines()
    sources = dict(line[2:].split(": ", 1) for line in lines if line.startswith("#"))
    release = nearest_release(sources, torch_version)
    rows = [line.split("\t") for line in lines[len(sources) + 1 :]]
    return SupportTable(sources[release], [_listing(row) for row in rows if release in row[1].split()], release)


def find_family(chip: str) -> str:
    """The product family of a chip, or the family of that name."""
    bare = re.sub(r"[\s_-]|ASCEND|ATLAS", "", unicodedata.normalize("NFKC", chip).upper())
    if family := {"910B": "A2", "910C": "A3", "950": "950DT"}.get(bare, bare if bare in FAMILIES else ""):
        return family
    try:
        return find_chip(bare).family.stem.upper()
    except DrynpuError:
        raise DrynpuError(f"unknown chip {chip!r}. Choose {', '.join(FAMILIES)}, or a chip such as 910B3.") from None
