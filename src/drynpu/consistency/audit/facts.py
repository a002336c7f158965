"""What is kept of a source file.

An expression is kept as a *path*, which says how its value was reached: a root, then steps, joined by dots.
`@torch/package.PackageExporter.().close` is the `close` of what calling `PackageExporter` gives. A path needs
no other file, so each file is scanned and cached alone, and paths are resolved when a question is asked.
"""

from __future__ import annotations

from typing import NamedTuple

# Roots.
MODULE = "@"  # @torch/fx/node, or @suite/package/test_misc
IMPORT = "~"  # ~FOLDER|a/b: the module a.b, as found from a folder of the suite
FIXTURE = "&"  # &MODULE|name: a test's argument, which pytest may fill
TEXT = "'"  # a string literal that could be a name
MANY = "["  # before a path: a collection of those
UNKNOWN = "?"
PLAIN = "!"  # a value of Python's own types

# Steps, besides attribute names.
CALL = "()"
ITEM = "[]"
ENTER = "<>"

SUITE = "suite"
TOP_LEVEL = "<module>"
MAX_NESTING = 100  # of folders, base classes, imports and aliases

# What a scope does with a name, weakest first.
USED, RETURNED, ASSERTED, TABLE = range(4)

Span = tuple[int, int]
Handover = tuple[str, "int | str"]  # the callee's path, and the argument's position or keyword


class Use(NamedTuple):
    """A scope (a function, or a variable that holds a table) names something."""

    path: str
    scope: str
    line: int
    role: int
    assertion: Span | None  # the one that it reaches if ASSERTED, else the scope's nearest
    handovers: tuple[Handover, ...]
    hint: str  # the receiver's variable, or the class of an OpInfo entry


class Symbol(NamedTuple):
    kind: str  # alias, class, function or value
    paths: tuple[str, ...]  # what it stands for, its bases, what it returns, or what it holds
    line: int = 0
    # For a function: each parameter, the assertion that it reaches, and whom it is handed to.
    parameters: tuple[tuple[str, Span | None, tuple[Handover, ...]], ...] = ()


class Facts(NamedTuple):
    symbols: dict[str, Symbol]  # by qualified name
    stars: list[str]  # the modules of `from ... import *`
    uses: dict[str, list[Use]]  # by the path's last step
    tests: int


def module_id(root: str, file: str) -> str:
    """`torch/fx` for `fx/__init__.py`. Dots are escaped, because they separate steps."""
    stem = f"{root}/{file}".removesuffix(".pyi").removesuffix(".py").removesuffix("/__init__")
    return stem.replace(".", "%2E")


def last_step(path: str) -> str:
    return path.rpartition(".")[2].rpartition("|")[2].rpartition("/")[2]


def is_test(scope: str) -> bool:
    return scope.rpartition(".")[2].startswith("test")
