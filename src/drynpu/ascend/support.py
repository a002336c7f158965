"""Which of PyTorch's APIs the vendor's docs list as supported, per product family and with which dtypes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from drynpu.ascend.chips import find_chip
from drynpu.errors import DrynpuError

FAMILIES = ("A2", "A3", "950DT")
TABLE_FILE = Path(__file__).with_name("support.tsv")
_COLUMNS = ("api", "npu_name", "page", "restricted", *FAMILIES)


@dataclass
class Listing:
    api: str
    page: str
    supported: dict[str, bool] = field(default_factory=dict)  # a family that is left out is unverified
    dtypes: dict[str, list[str]] = field(default_factory=dict)
    npu_name: str = ""  # what a torch.cuda API is called on the card
    restricted: bool = False  # the page states limits besides the dtypes


@dataclass
class SupportTable:
    source: str
    listings: list[Listing]

    def as_tsv(self) -> str:
        def cell(listing: Listing, family: str) -> str:
            if family not in listing.supported:
                return ""
            return " ".join(["yes", *listing.dtypes.get(family, [])]) if listing.supported[family] else "no"

        rows = [
            [one.api, one.npu_name, one.page, "yes" if one.restricted else "", *(cell(one, f) for f in FAMILIES)]
            for one in self.listings
        ]
        return f"# {self.source}\n" + "".join("\t".join(row) + "\n" for row in [list(_COLUMNS), *rows])


def _listing(cells: Iterable[str]) -> Listing:
    api, npu_name, page, restricted, *families = cells
    stated = {family: cell.split() for family, cell in zip(FAMILIES, families, strict=False) if cell}
    supported = {family: words[0] == "yes" for family, words in stated.items()}
    dtypes = {family: words[1:] for family, words in stated.items() if words[1:]}
    return Listing(api, page, supported, dtypes, npu_name, bool(restricted))


@cache
def bundled_table() -> SupportTable:
    source, _, *rows = TABLE_FILE.read_text(encoding="utf-8").splitlines()
    return SupportTable(source.removeprefix("# "), [_listing(row.split("\t")) for row in rows])


def find_family(chip: str) -> str:
    """The product family of a chip, or the family of that name."""
    bare = re.sub(r"[\s_-]|ASCEND|ATLAS", "", unicodedata.normalize("NFKC", chip).upper())
    if family := {"910B": "A2", "910C": "A3", "950": "950DT"}.get(bare, bare if bare in FAMILIES else ""):
        return family
    try:
        find_chip(bare)
    except DrynpuError:
        raise DrynpuError(f"unknown chip {chip!r}. Choose {', '.join(FAMILIES)}, or a chip such as 910B3.") from None
    return "A2"
