"""What a name in a file stands for: through its own imports and aliases, and then through the project's other files."""

from __future__ import annotations

import ast
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from drynpu.consistency.audit.facts import IMPORT, MODULE, SUITE, Symbol, module_id
from drynpu.consistency.audit.folder import Folder
from drynpu.consistency.audit.resolve import Resolver, TooIntricate

_ROOTS = ("torch", "torch_npu")
OF_INTEREST = ("torch.cuda", "torch.backends", "torch.npu", "torch_npu")
_A_VALUE = re.compile(r"torch\.(version\.|backends\.\w+\.(?!matmul$))")
Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Binding(NamedTuple):
    target: str  # dotted, with a leading dot for each level of a relative import; empty for a plain variable
    line: int = 0  # of the import, if it copies a name out of its module
    value: ast.expr | None = None  # what a variable is first given


def chain_of(node: ast.AST) -> list[str]:
    """`a.b.c` as its names; nothing for any other expression."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return [node.id, *reversed(names)] if isinstance(node, ast.Name) else []


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Of one scope, in order."""
    pending: list[ast.AST] = [*reversed(body)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for part in ("finalbody", "orelse", "handlers", "cases", "body"):
                pending += reversed(getattr(node, part, ()))


def imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[ast.alias, str]]:
    """Each alias, with the dotted name that is imported."""
    module = "" if isinstance(node, ast.Import) else "." * node.level + (f"{node.module}." if node.module else "")
    return ((alias, module + alias.name) for alias in node.names)


class Bindings:
    """Of one scope. A name that is bound to two things, as by a choice of device, stands for neither."""

    def __init__(self, scope: Scope, outer: Bindings | None = None) -> None:
        self.outer = outer
        self.names: dict[str, Binding] = {}
        self.stars: list[str] = []
        if not isinstance(scope, ast.Module):
            self.names = {node.arg: Binding("") for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
        for node in () if isinstance(scope, ast.Lambda) else _statements(scope.body):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._import(node)
            elif isinstance(node, ast.Assign):
                is_none = isinstance(node.value, ast.Constant) and node.value.value is None  # after a failed import
                for target in node.targets:
                    if isinstance(target, ast.Name) and not is_none:
                        self._bind(target.id, Binding(self._alias(node.value), value=node.value))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._bind(node.name, Binding(""))
            elif isinstance(node, ast.For | ast.AnnAssign) and isinstance(node.target, ast.Name):
                self._bind(node.target.id, Binding(""))

    def _alias(self, value: ast.expr) -> str:
        dotted = self.dotted(value)
        return "" if _A_VALUE.match(dotted) else dotted

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias, target in imported(node):
            if alias.name == "*":
                self.stars.append(target.removesuffix("*").removesuffix(".") or ".")
            elif isinstance(node, ast.ImportFrom):
                self._bind(alias.asname or alias.name, Binding(target, node.lineno))
            else:
                first = target.partition(".")[0]
                self._bind(alias.asname or first, Binding(target if alias.asname else first))

    def _bind(self, name: str, binding: Binding) -> None:
        if self.names.setdefault(name, binding).target != binding.target:
            self.names[name] = Binding("")

    def find(self, name: str) -> Binding | None:
        return self.names.get(name) or (self.outer.find(name) if self.outer else None)

    def dotted(self, node: ast.AST) -> str:
        first, *rest = chain_of(node) or [""]
        binding = self.find(first) or Binding(first if first in _ROOTS else "")
        return binding.target and ".".join([binding.target, *rest])


class Project(Folder):
    """The files under a path, with the names that each passes on to those that import it."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, SUITE)
        self._symbols: dict[str, tuple[dict[str, Symbol], list[str]]] = {}
        self._last_names: dict[str, set[str]] = {}  # the aliases of each
        self._of_interest: set[str] = set()
        self.passed_on: set[str] = set()
        # With no torch to read, every name under it resolves to itself.
        self._resolver = Resolver(Folder(Path(os.devnull), "torch"), self)

    def symbols(self, module: str) -> tuple[dict[str, Symbol], list[str]]:
        return self._symbols.get(module, ({}, []))

    def learn(self, file: str, tree: ast.Module) -> None:
        bindings, symbols = Bindings(tree), {}
        for name, (target, _, _) in bindings.names.items():
            if target:
                symbols[name] = Symbol("alias", (path_of(target, file),))
                self._last_names.setdefault(target.rpartition(".")[2], set()).add(name)
                if target.startswith(OF_INTEREST) or (target == "torch" != name):
                    self._of_interest.add(name)
        self._symbols[module_id(SUITE, file)] = symbols, [path_of(star, file) for star in bindings.stars]

    def follow_imports(self) -> set[str]:
        """Once all files are known: the names under which one may get a part of CUDA or torch_npu from another."""
        pending = list(self._of_interest)
        while pending:
            if (name := pending.pop()) not in self.passed_on:
                self.passed_on.add(name)
                pending += self._last_names.get(name, ())
        self._resolver = Resolver(self._resolver.torch, self)
        return self.passed_on

    def has_module(self, name: str, file: str) -> bool:
        """Whether an absolute import may be of the project's own module."""
        return self._resolver.things(path_of(name, file))[0].kind == "module" and not file.endswith(f"{name}.py")

    def resolve(self, dotted: str, file: str) -> str:
        """A name of the project's, as the name in torch or torch_npu that it leads to."""
        parts = dotted.lstrip(".").split(".")
        if parts[0] in _ROOTS or self.passed_on.isdisjoint(parts):
            return dotted
        try:
            things = self._resolver.things(path_of(dotted, file))
        except TooIntricate as error:
            raise ValueError(str(error)) from None
        is_outside = len(things) == 1 and things[0].kind == "absent" and things[0].name.startswith("torch")
        return things[0].name if is_outside else dotted


def path_of(dotted: str, file: str) -> str:
    """In the resolver's notation."""
    folder = module_id(SUITE, posixpath.join(posixpath.dirname(file), "__init__.py"))
    name = dotted.lstrip(".")
    if level := len(dotted) - len(name):
        parts = folder.split("/")
        return f"{MODULE}{'/'.join(parts[: max(1, len(parts) - level + 1)])}.{name}".rstrip(".")
    return MODULE + name if name.partition(".")[0] == "torch" else f"{IMPORT}{folder}|{name}"
