"""Looks an API up in the vendor's support table, under any of its names."""

from __future__ import annotations

import difflib
from collections import defaultdict
from dataclasses import dataclass

from drynpu.ascend.support import FAMILIES, Listing, Restriction, SupportTable
from drynpu.consistency.audit.library import Library


@dataclass(frozen=True)
class Support:
    family: str
    listing: Listing | None

    def answer(self, family: str = "") -> str:
        supported = self.listing.supported.get(family or self.family) if self.listing else None
        return {True: "supported", False: "unsupported", None: "unlisted"}[supported]

    @property
    def by_family(self) -> dict[str, str]:
        return {family: self.answer(family) for family in FAMILIES}

    @property
    def dtypes(self) -> list[str]:
        return self.listing.dtypes.get(self.family, []) if self.listing else []

    @property
    def restrictions(self) -> list[Restriction]:
        return [one for one in self.listing.restrictions if self.family in one.families] if self.listing else []


def _plain(name: str) -> str:
    return name.replace("torch_npu.npu.", "torch.npu.")


class SupportIndex:
    def __init__(self, table: SupportTable, library: Library) -> None:
        self.source, self.release = table.source, table.release
        self._library = library
        self._by_name = {_plain(one.npu_name): one for one in table.listings if one.npu_name}
        self._by_name |= {_plain(one.api): one for one in table.listings}
        self._by_last_name = defaultdict(list)
        for listing in table.listings:
            self._by_last_name[listing.api.rpartition(".")[2]].append(listing)

    def find(self, api: str) -> Listing | None:
        if listing := self._by_name.get(_plain(api)):
            return listing
        parent, _, name = api.rpartition(".")
        for listing in self._by_last_name.get(name, []):
            if not listing.api.startswith("torch"):  # such as Optimizer.step
                if api.endswith(f".{listing.api}"):
                    return listing
            elif self._may_be_same(parent, listing.api.rpartition(".")[0]) and self._library.is_same(api, listing.api):
                return listing
        return None

    @staticmethod
    def _may_be_same(parent: str, other: str) -> bool:
        """Members of differently named classes are not, which spares reading those classes."""
        mine, theirs = parent.rpartition(".")[2], other.rpartition(".")[2]
        return mine == theirs or not (mine[:1].isupper() or theirs[:1].isupper())

    def names_like(self, api: str) -> list[str]:
        """Listed names that end as this one does, for a name that was typed without its module."""
        ending = api.removeprefix("torch").lower()
        found = [name for name in self._by_name if name.lower().endswith(ending)]
        return sorted(found, key=len)[:3] or difflib.get_close_matches(api, self._by_name, 2, 0.95)
