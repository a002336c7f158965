"""Completes a few lines of source into a snippet, with the fixtures and the imports that they name."""

from __future__ import annotations

import ast
import importlib.util
import inspect
import re
import sys
from functools import cache
from typing import Any

from drynpu.consistency.worker.describe import walk
from drynpu.consistency.worker.fixtures import BASELINES, FIXTURES

MODULES = frozenset(["torch", "torch_npu", "sympy", "numpy", *sys.stdlib_module_names]) - FIXTURES.keys()
_WITH_TORCH = re.compile(r"torch\.(nn|optim|autograd|jit|compiler|linalg|special|fft|ops|_C)").fullmatch
_DOTTED = re.compile(r"""(?<![\w."'])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+""")


@cache
def free_names(source: str) -> tuple[str, ...]:
    nodes = list(ast.walk(ast.parse(source)))
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id not in bound]
    return tuple(dict.fromkeys(node.id for node in sorted(names, key=lambda node: (node.lineno, node.col_offset))))


def _needed(lines: list[str], found: dict[str, str], pending: tuple[str, ...] = ()) -> dict[str, str]:
    for name in [name for line in lines for name in free_names(line)]:
        if name in FIXTURES and name not in found and name not in pending:
            _needed([FIXTURES[name]], found, (*pending, name))
            found[name] = FIXTURES[name]
    return found


def needs_the_device(source: str) -> bool:
    return any("device_type" in text for text in _needed([source], {}).values())


@cache
def _import_of(dotted: str) -> tuple[str, str]:
    """The statement that makes a name usable, and the name as it is then written."""
    parts = dotted.split(".")
    found = walk(dotted)
    count = max((n for n in range(1, len(parts) + 1) if ".".join(parts[:n]) in sys.modules), default=1)
    if count == len(parts) and count > 1 and len(found) == count and not inspect.ismodule(found[-1]):
        count -= 1  # a function that hides its module
    module, rest = ".".join(parts[:count]), parts[count:]
    is_hidden = not all(map(inspect.ismodule, found[:count]))
    is_taken = not rest or rest[0] in FIXTURES or rest[0] in MODULES or rest[0] in dir(__import__("builtins"))
    if is_hidden or (count > 2 and not is_taken and len(found) > count and callable(found[count])):
        return f"from {module} import {rest[0]}", ".".join(rest)
    return f"import {'torch' if _WITH_TORCH(module) else module}", dotted


def snippet(setup: list[str], steps: list[str], probes: list[str]) -> dict[str, Any]:
    fixtures = _needed([*setup, *(step for step in steps if not step.endswith(":"))], {})
    own = {line.partition(" = ")[0] for line in setup}
    imports = {"import torch"}

    def shortened(found: re.Match[str]) -> str:
        root = found[0].partition(".")[0]
        if root not in MODULES or root in own or not importlib.util.find_spec(root):
            return found[0]
        statement, name = _import_of(found[0])
        if name.partition(".")[0] in own:
            statement, name = f"import {statement.split()[1]}", found[0]
        imports.add(statement)
        return name

    def written(lines: list[str]) -> list[str]:
        return [_DOTTED.sub(shortened, line) for line in lines]

    definitions = [text for name, text in fixtures.items() if text.startswith(("def ", "class ")) and name != "record"]
    made = {
        "definitions": written(definitions),
        "setup": written([text for text in fixtures.values() if text not in definitions] + setup),
        "steps": written(steps),
        "probes": written(probes + ["sorted(os.listdir(folder))"] * ("folder" in fixtures)),
        "baseline": [use for name, use in BASELINES.items() if name in fixtures and "x" in fixtures],
    }
    return {**made, "imports": sorted(imports)}


def statements(source: str) -> list[str]:
    """A program, as statements that can fail one by one."""
    made = snippet([], source.splitlines(), [])
    return [*made["imports"], *made["definitions"], *made["setup"], *made["steps"]]
