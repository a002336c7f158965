"""Works out what a path stands for, through imports, aliases, base classes and return types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from drynpu.consistency.audit.facts import (
    CALL,
    ENTER,
    FIXTURE,
    IMPORT,
    ITEM,
    MANY,
    MAX_NESTING,
    MODULE,
    PLAIN,
    SUITE,
    TEXT,
    UNKNOWN,
    Symbol,
)
from drynpu.consistency.audit.folder import Folder

MAX_STEPS = 2_000_000  # for one file and one API; a file of PyTorch's suite takes up to 140,000
_Key = TypeVar("_Key")


class TooIntricate(Exception):
    """A name is past the limits of what is followed. The message says which."""


class Thing(NamedTuple):
    # module, class, function, value: a definition. instance: of the class. many: a collection of the path `name`.
    # absent: a name that the source does not define, such as one of another torch. foreign: none of torch's.
    kind: str
    module: str = ""
    name: str = ""

    @property
    def last_name(self) -> str:
        return (self.name or self.module).replace("/", ".").rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.module.replace('/', '.')}.{self.name}".strip(".")


FOREIGN = Thing("foreign")
Things = tuple[Thing, ...]  # the possibilities; empty when nothing is known


class Resolver:
    def __init__(self, torch: Folder, suite: Folder | None = None) -> None:
        self.torch, self.suite = torch, suite
        self._things: dict[str, Things] = {}
        self._lineages: dict[Thing, Things] = {}
        self._depth = 0
        self.steps_left = float("inf")  # a caller may set a budget

    def step(self, count: int = 1) -> None:
        self.steps_left -= count
        if self.steps_left < 0:
            raise TooIntricate(f"its names take more than {MAX_STEPS:,} steps to follow")

    def _remembered(
        self, known: dict[_Key, Things], key: _Key, meanwhile: Things, find: Callable[[], Things]
    ) -> Things:
        self.step()
        if key not in known:
            known[key] = meanwhile  # ends cycles
            try:
                known[key] = self._nested(find)
            except (TooIntricate, RecursionError):
                del known[key]
                raise
        return known[key]

    def _nested(self, find: Callable[[], Things]) -> Things:
        if self._depth >= MAX_NESTING:
            raise TooIntricate(f"a chain of more than {MAX_NESTING} base classes, imports or aliases")
        self._depth += 1
        try:
            return find()
        finally:
            self._depth -= 1

    def index_of(self, module: str) -> Folder:
        return self.suite if self.suite and module.startswith(SUITE) else self.torch

    def symbol(self, thing: Thing) -> Symbol | None:
        return self.index_of(thing.module).symbols(thing.module)[0].get(thing.name)

    def named(self, dotted: str) -> Things:
        """What a name such as `torch.nn.Linear.forward` stands for."""
        return self.things(MODULE + dotted if dotted.partition(".")[0] == "torch" else f"{IMPORT}{SUITE}|{dotted}")

    def things(self, path: str) -> Things:
        if path not in self._things and path[0] != MANY:
            for end in [n for n, character in enumerate(path) if character == "."]:  # so that its length is no depth
                self._remembered(self._things, path[:end], (), partial(self._resolve, path[:end]))
        return self._remembered(self._things, path, (), partial(self._resolve, path))

    def objects(self, path: str) -> Things:
        """As `things`, with each variable and property replaced by what it holds."""
        return self._contents(self.things(path))

    def lineage(self, cls: Thing) -> Things:
        """A class, then its bases."""
        cls = cls._replace(kind="class")
        found = self._remembered(self._lineages, cls, (cls,), partial(self._ancestry, cls))
        self.step(len(found))
        return found

    def _ancestry(self, cls: Thing) -> Things:
        symbol = self.symbol(cls)
        bases = [base for path in (symbol.paths if symbol else ()) for base in self.things(path)]
        inherited = [older for base in bases if base.kind == "class" for older in self.lineage(base)]
        # A shared base comes after all that derive from it.
        return (cls, *reversed(dict.fromkeys(reversed(inherited))))

    def member(self, owner: Thing, name: str) -> Things:
        if owner.kind == "module":
            return self._in_module(owner.module, name, set()) or (Thing("absent", "", f"{owner}.{name}"),)
        if owner.kind in ("class", "instance"):
            for cls in self.lineage(owner):
                if found := self._defined(cls.module, f"{cls.name}.{name}"):
                    return found
        elif owner.kind in ("foreign", "many"):
            return (FOREIGN,)
        elif self._is_module(hidden := f"{owner.module}/{owner.name}") or (
            owner.module.endswith(f"/{owner.name}") and (hidden := owner.module)
        ):  # a function that hides the module of the same name
            return self.member(Thing("module", hidden), name)
        return (Thing("absent", "", f"{owner}.{name}"),)

    def _resolve(self, path: str) -> Things:
        if path[0] == MANY:
            return (Thing("many", "", path[1:]),)
        if path[0] in (PLAIN, TEXT):
            return (FOREIGN,)
        if path[0] == UNKNOWN:
            return ()
        before, _, last = path.rpartition(".")
        if not before:
            return self._root(path)
        found: list[Thing] = []
        for thing in self.things(before):
            held = self._contents((thing,))
            if last in (CALL, ITEM, ENTER):
                found += [result for one in held for result in self._operate(one, last)]
            else:
                found += [result for one in held or (thing,) for result in self.member(one, last)]
        return tuple(dict.fromkeys(found))[:12]

    def _root(self, root: str) -> Things:
        if root[0] == MODULE:
            known = self._is_module(root[1:])
            return (Thing("module", root[1:]) if known else Thing("absent", "", root[1:].replace("/", ".")),)
        place, _, name = root[1:].rpartition("|")
        folders = [place.rsplit("/", up)[0] for up in range(place.count("/") + 1)]
        if root[0] == FIXTURE:
            for module in [place, *(f"{folder}/conftest" for folder in folders)]:
                if self._is_module(module) and (found := self._defined(module, name)):
                    return found
            return ()
        if self.suite and place.startswith(SUITE):
            # The suite's own folder may be imported as a package, as in `from tests.helpers import ...`.
            first, _, rest = name.partition("/")
            inside = [f"{SUITE}/{rest}".rstrip("/")] if first == self.suite.folder.resolve().name else []
            for module in [*(f"{folder}/{name}" for folder in folders), *inside]:
                if self._is_module(module):
                    return (Thing("module", module),)
        return (Thing("absent", "", name.replace("/", ".")) if name.startswith("torch_") else FOREIGN,)

    def _is_module(self, module: str) -> bool:
        index = self.index_of(module)
        return module in index.modules or module in index.packages

    def _defined(self, module: str, name: str) -> Things:
        symbol = self.index_of(module).symbols(module)[0].get(name)
        if symbol is None:
            return ()
        if symbol.kind != "alias":
            return (Thing(symbol.kind, module, name),)
        if symbol.paths[0] == f"{MODULE}{module}.{name}":  # from . import name
            return ()
        target = self.things(symbol.paths[0])
        return target if target and FOREIGN not in target else (Thing("value", module, name),)

    def _in_module(self, module: str, name: str, seen: set[str]) -> Things:
        symbol = self.symbol(Thing("", module, name))
        if seen and symbol and symbol.kind == "alias" and self.torch.modules.get(module, "").endswith(".pyi"):
            return ()  # a stub imports for its annotations, and passes none of that on
        if found := self._defined(module, name):
            return found
        if self._is_module(f"{module}/{name}"):
            return (Thing("module", f"{module}/{name}"),)
        seen.add(module)
        for star in reversed(self.index_of(module).symbols(module)[1]):
            for source in self.things(star):
                is_new = source.kind == "module" and source.module not in seen
                if is_new and (found := self._nested(partial(self._in_module, source.module, name, seen))):
                    return found
        return ()

    def _contents(self, things: Things, depth: int = 0) -> Things:
        found: list[Thing] = []
        self.step(len(things))
        for thing in things:
            if thing.kind != "value":
                found.append(thing)
            elif depth < 6:
                found += self._contents(self._held(thing), depth + 1)
        return tuple(dict.fromkeys(found))

    def _held(self, thing: Thing) -> Things:
        symbol = self.symbol(thing)
        found = [one for path in (symbol.paths if symbol else ()) for one in self.things(path)]
        # `Optional[Tensor]` is a Tensor, and torch's `x = None` says nothing of what x will hold.
        is_vague = thing.module.startswith("torch") and thing.kind == "value"
        return tuple(one for one in found if one != FOREIGN) or (() if is_vague else tuple(found))

    def _operate(self, thing: Thing, operation: str) -> Things:
        if thing.kind == "many":  # entering one is for a generator that is a context manager or a fixture
            return (FOREIGN,) if operation == CALL else self.things(thing.name)
        if thing.kind == "foreign":
            return () if operation == ITEM else (thing,)
        if thing.kind == "absent" or operation == ENTER:
            return (thing,)
        if thing.kind == "class":
            return (thing._replace(kind="instance") if operation == CALL else thing,)
        if thing.kind == "function":
            return self._held(thing) if operation == CALL else ()
        for name in ("forward", "__call__") if operation == CALL else ("__getitem__", "__next__"):
            for method in self.member(thing, name):
                if method.kind == "function":
                    return self._held(method)
        return ()
