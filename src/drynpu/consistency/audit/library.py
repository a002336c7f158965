"""The installed torch, as its source tells it."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from drynpu.consistency.audit.index import Index, Progress
from drynpu.consistency.audit.matching import Match, Target, TorchText
from drynpu.consistency.audit.resolve import FOREIGN, Resolver, Thing

_POPULAR = 0.035  # the share of a suite's files that import a module
_TABLE_FILES = ("common_methods_invocations.py", "common_modules.py", "common_optimizers.py", "opinfo/definitions/")
# The parts of op_db that tests import, by the class of their entries.
_PARTS = {
    "UnaryUfuncInfo": "unary_ufuncs",
    "BinaryUfuncInfo": "binary_ufuncs",
    "ReductionOpInfo": "reduction_ops",
    "SpectralFuncInfo": "spectral_funcs",
    "ShapeFuncInfo": "shape_funcs",
}
_FOREACH = [f"foreach_{kind}_op_db" for kind in ("unary", "binary", "pointwise", "reduce", "other")]


class Entry(NamedTuple):
    """An API's entry in the tables that PyTorch's tests run over."""

    api: str  # the name that the table has it by
    tables: list[str]
    place: str


class Library:
    TABLES = ("op_db", "module_db", "optim_db", *_PARTS.values(), *_FOREACH)

    def __init__(self, folder: Path) -> None:
        self.index = Index(folder, "torch", (".py", ".pyi"))
        self.text = TorchText(self.index)
        self._resolver = Resolver(self.index)

    def read_ahead(self, suite: Index, progress: Progress | None) -> None:
        """Scans the part of torch that a large suite leans on, so that no later question has to wait for it."""

        def imported_by(index: Index, module: str) -> set[str]:
            symbols, stars = index.symbols(module)
            paths = [*stars, *(symbol.paths[0] for symbol in symbols.values() if symbol.kind == "alias")]
            return {path[1:].partition(".")[0] for path in paths} & self.index.modules.keys()

        counts = Counter(module for own in suite.modules for module in imported_by(suite, own))
        popular = [module for module, count in counts.items() if count >= _POPULAR * len(suite.files)]
        self.index.update([self.index.modules[module] for module in popular], progress)
        packages = [module for module in ("torch/nn/modules", *popular) if module in self.index.packages]
        inner = {one for package in packages for one in imported_by(self.index, package) if one.startswith(package)}
        self.index.update(sorted(self.index.modules[module] for module in inner), progress)

    def targets(self, api: str, resolver: Resolver | None = None) -> list[Target]:
        resolver = resolver or self._resolver
        parent, _, name = api.rpartition(".")
        if name in ("__init__", "__new__"):
            return self.targets(parent, resolver)
        owners = [
            owner if owner.kind == "absent" else owner._replace(kind="class")
            for owner in (resolver.objects(f"@{parent}") if parent.startswith("torch.") else ())
            if owner.kind in ("class", "instance")
        ]
        things = [thing for thing in resolver.named(api) if thing != FOREIGN] or [Thing("absent", "", api)]
        return [Target(resolver, self.text, thing, name, owners[0] if owners else None) for thing in things]

    def defines(self, api: str) -> bool:
        """Whether the source defines the name. Compiled and generated names may exist all the same."""
        things = self._resolver.named(api)
        return bool(things) and all(thing.kind not in ("absent", "foreign") for thing in things)

    def is_instance_attribute(self, api: str) -> bool:
        target = self.targets(api)[0]
        is_stub = self.index.modules.get(target.thing.module, "").endswith(".pyi")
        return target.owner is not None and target.thing.kind == "value" and not is_stub

    def module_of(self, api: str) -> str:
        """The module to import so that the name can be used."""
        while api and [thing.kind for thing in self._resolver.named(api)] != ["module"]:
            api = api.rpartition(".")[0]
        return api

    def public_names(self, path: str, resolver: Resolver) -> list[str]:
        """What a path names in torch, each by the shortest name that leads to it."""
        before, _, name = path.rpartition(".")
        owners = [one for one in (resolver.objects(before) if before else ()) if one.kind in ("class", "instance")]
        things = [owner._replace(kind="class") for owner in owners] or resolver.things(path)
        names = []
        for thing in things:
            if thing.module.startswith("torch") and thing.kind != "module":
                parts = thing.module.split("/")
                exported = (".".join([*parts[:n], thing.name]) for n in range(1, len(parts) + 1))
                shortest = next((one for one in exported if thing in self._resolver.named(one)), str(thing))
                names.append(f"{shortest}.{name}" if owners else shortest)
        return names

    def is_same(self, api: str, other: str) -> bool:
        """Whether two names are one API, as torch.nn.Parameter and torch.nn.parameter.Parameter are."""
        mine, theirs = self.targets(api)[0], self.targets(other)[0]
        return (mine.thing, mine.owner) == (theirs.thing, theirs.owner)

    def entries(self, api: str) -> list[Entry]:
        found = []
        prefixes = tuple(f"testing/_internal/{name}" for name in _TABLE_FILES)
        files = [file for file in self.index.files if file.startswith(prefixes)]
        for target in self.targets(api):
            stem = target.name.removeprefix("_foreach_").removesuffix("_").encode()
            needles = [stem] if stem[:1].isupper() else [a + stem + b for a in (b".", b"'", b'"') for b in (b"'", b'"')]
            likely = [file for file in files if any(needle in self.text.source(file) for needle in needles)]
            for file, use in self.index.uses(target.name, likely):
                if use.scope in self.TABLES and use.hint.endswith("Info") and target.match(use) is Match.YES:
                    tables = [use.scope, *filter(None, [_PARTS.get(use.hint)])]
                    found.append(
                        Entry(use.path[1:].replace("/", "."), tables, f"{use.hint} in torch/{file}:{use.line}")
                    )
        return found
