"""Decides whether a use of a name is a use of the API, and not of something else by that name."""

from __future__ import annotations

import io
import itertools
import re
from enum import Enum
from functools import cached_property
from pathlib import Path

from drynpu.consistency.audit.facts import Use
from drynpu.consistency.audit.index import Index
from drynpu.consistency.audit.resolve import Resolver, Thing

_PYTHONS_METHODS = frozenset(
    name for kind in (str, list, dict, set, float, int, io.BytesIO, Path, re.Match) for name in dir(kind)
)


class Match(Enum):
    NO = 0
    MAYBE = 1  # the receiver's class is unknown; only running the test can tell
    YES = 2


def words(name: str) -> list[str]:
    """`["extern", "hook"]` for `ExternHooks`."""
    return [word.lower().removesuffix("s") for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+", name)]


def spells(title: list[str], name: str, at_start: bool = False) -> bool:
    """Whether a run of the words is the name, however it is divided: `bfloat16_storage` is BFloat16Storage."""
    wanted = "".join(words(name))
    starts = range(min(1, len(title)) if at_start else len(title))
    return any(wanted in itertools.accumulate(title[start : start + 12]) for start in starts)


class TorchText:
    """Plain searches of torch's source, which pick the few files that are worth parsing."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._sources: dict[str, bytes] = {}

    def source(self, file: str) -> bytes:
        if file not in self._sources:
            try:
                self._sources[file] = (self._index.folder / file).read_bytes()
            except OSError:
                self._sources[file] = b""
        return self._sources[file]

    def files_with(self, text: str, folder: str = "") -> list[str]:
        needle = text.encode()
        whole = re.compile(re.escape(needle) + rb"(?!\w)").search
        files = [file for file in self._index.files if file.startswith(folder) and not file.startswith("testing/")]
        return [file for file in files if needle in self.source(file) and whole(self.source(file))]


class Target:
    """A definition to look for. `owner` is the class that it was asked of, which may have inherited it."""

    def __init__(self, resolver: Resolver, text: TorchText, thing: Thing, name: str, owner: Thing | None) -> None:
        self._resolver, self._text = resolver, text
        self.thing, self.name, self.owner = thing, name, owner

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, self.thing.last_name]))

    def match(self, use: Use) -> Match:
        resolver = self._resolver
        before, _, name = use.path.rpartition(".")
        if self.owner is None or not before:
            return Match.YES if self.thing in resolver.things(use.path) else Match.NO
        receivers = resolver.objects(before)
        for receiver in receivers:
            if receiver.kind == "module":  # a variable of a module may hold the member
                continue
            if receiver == self.owner or (
                receiver.kind in ("class", "instance")
                and self.owner in resolver.lineage(receiver)
                and (self.thing.kind == "absent" or self.thing in resolver.member(receiver, name))
            ):
                return Match.YES
        if any(one._replace(kind="class") in resolver.lineage(self.owner) for one in receivers if one.kind != "module"):
            return Match.MAYBE  # declared as a base class, it may be this one
        # What a compiled function returns is absent from the source, and so of unknown class.
        if any(receiver.kind != "absent" or receiver.last_name[:1].isupper() for receiver in receivers):
            return Match.NO
        return Match.YES if self._is_named_after_owner(use.hint) or self._is_distinctive else Match.MAYBE

    def _is_named_after_owner(self, variable: str) -> bool:
        """As `shape_env` and `new_node` are. `exporter` is not enough for a PackageExporter."""
        assert self.owner
        expected = words(self.owner.last_name)
        return words(variable)[-len(expected) :] == expected and self.owner.last_name != "Module"

    @cached_property
    def _is_distinctive(self) -> bool:
        """Whether no other class is known to have a member of this name."""
        if self.name in _PYTHONS_METHODS or "_" not in self.name.strip("_") or self.thing.kind == "absent":
            return False
        assert self.owner
        if not self.thing.name.startswith(f"{self.owner.name}.") and self.owner.name != "Tensor":
            return False
        suite = self._resolver.suite
        if isinstance(suite, Index) and suite.defines_member(self.name):
            return False
        files = self._text.files_with(f"    def {self.name}")
        definition = re.compile(rb"    def %b\(\s*(self|cls)" % re.escape(self.name.encode()))
        return sum(bool(definition.search(self._text.source(file))) for file in files) <= 1 and not any(
            name.endswith(f".{self.name}") and name != self.thing.name
            for name in self._resolver.torch.symbols(self.thing.module)[0]
        )
