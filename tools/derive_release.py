"""Writes the layer of one release line: what its versions lack, or have otherwise, against the vendor's newest.

python tools/derive_release.py LINE CANN SOURCE... --newest SOURCE [--newest SOURCE]

A source is a wheel of torch_npu, or a checkout of a branch of Ascend/pytorch with its op-plugin submodule. Nothing in
it is run. A name that a release might bind in a way that cannot be read counts as present: a false alarm is worse than
a miss. A checkout does not show the graph engines, which are built from another repository.
"""

import argparse
import ast
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from vendor_package import Definition, Package

from drynpu.activation import OVERLAY
from drynpu.ascend.chips import DATA
from drynpu.ascend.names import is_vendor_name, vendor_members
from drynpu.compile.backends import VENDOR_BACKENDS
from drynpu.files import write_file

ENGINES = ("torchair", "npugraph_ex")
NATIVE = "torch_npu._C"
# A whole string, in source or in a library, with a prefix of the vendor's.
VARIABLE = re.compile(rb"""['"\0]((?:TORCH_(?:NPU|HCCL|TRANSFER)|TORCHINDUCTOR_NPU|PYTORCH_ALLOC)_[A-Z_]+)(?=['"\0])""")
# Behaviour that has no name, by a text that only the releases which have it hold.
MARKS = {"level 3": b"configuring 0/1/2/3", "errors in backward": b"autogradNotImplementedFallback"}


@cache
def our_modules() -> dict[str, set[str]]:
    """With the words in each. The names of any other module are missing in drynpu anyway."""
    found = {}
    for path in sorted(path for package in ("torch_npu", *ENGINES) for path in (OVERLAY / package).rglob("*.py")):
        module = ".".join(path.relative_to(OVERLAY).with_suffix("").parts).removesuffix(".__init__")
        found[module] = set(re.findall(r"\w+", path.read_text(encoding="utf-8")))
    return found | {f"{engine}.{part}": found[engine] for engine in ENGINES for part in ("inference", "scope")}


@cache
def variables(package: Package) -> set[str]:
    return {name.decode() for data in package.files.values() for name in VARIABLE.findall(data)}


def parameters(node: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*node.args.args, *node.args.kwonlyargs)]


def methods(node: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    return {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}


def compare_definitions(name: str, new: Definition | None, old: Definition | None, release: Package) -> Iterator[str]:
    if isinstance(new, ast.FunctionDef) and isinstance(old, ast.FunctionDef):
        had, has = parameters(old), parameters(new)
        # One that was renamed is lacking as a keyword only, and the older name is not modelled.
        if not (old.args.kwarg or old.args.vararg) and set(had) <= set(has):
            yield from (f"{name}({parameter})" for parameter in has if parameter not in had)
    elif isinstance(new, ast.ClassDef) and isinstance(old, ast.ClassDef):
        for member, method in methods(new).items():
            if member in methods(old):
                yield from compare_definitions(f"{name}.{member}", method, methods(old)[member], release)
            elif not member.startswith("_") and member not in release.assigned:
                may_be_inherited = old.bases and (member in release.words or release.has_native_string(member))
                if not may_be_inherited:
                    yield f"{name}.{member}"


def is_bound(release: Package, module: str, name: str) -> bool:
    if name in release.bindings(module) or f"{module}.{name}" in release.modules:
        return True
    if module == "torch_npu":  # it takes in the operators, the dtypes of its C++, and the names of ATB's
        operators = {overload.partition(".")[0] for overload in release.schemas}
        if f"npu::{name}" in operators or name in release.assigned:
            return True
        is_quoted = name in release.strings and not name.startswith("npu_")
        return is_quoted or (not name.startswith(("npu_", "_npu_")) and release.has_native_string(name))
    return False


def lacking_names(newest: Package, release: Package) -> Iterator[str]:
    for module, ours in our_modules().items():
        if module == NATIVE:
            exported = {name for name in ours if name.startswith(("_npu", "_NPU")) and newest.has_native_string(name)}
            yield from (f"{NATIVE}.{name}" for name in exported if not release.has_native_string(name))
        elif module in release.modules:
            yield from compare_modules(module, newest, release)
        elif module in newest.modules and ("torchair" in release.modules or not set(ENGINES) & {*module.split(".")}):
            yield module


def compare_modules(module: str, newest: Package, release: Package) -> Iterator[str]:
    names = set(newest.bindings(module))
    if module == "torch_npu":
        names |= {name for name in vendor_members(module) if is_bound(newest, module, name)}
        names |= {overload.removeprefix("npu::").partition(".")[0] for overload in newest.schemas}
    for name in (name for name in names if not name.startswith("__")):
        full, definition = f"{module}.{name}", newest.bindings(module).get(name)
        if not (is_vendor_name(full) or (definition and name in our_modules()[module])):
            continue
        if is_bound(release, module, name):
            yield from compare_definitions(full, definition, release.bindings(module).get(name), release)
        else:
            yield full


def _plain(default: str) -> str:
    return "None" if default == "[]" else default.replace("'", '"')


def differences(newest: Package, release: Package) -> dict[str, str | int | None]:
    """None for what is lacking; otherwise an argument's default, or an operator's number of results."""
    found = dict.fromkeys(lacking_names(newest, release))
    for overload, schema in newest.schemas.items():
        if not (old := release.schemas.get(overload)):
            found[overload] = None
            continue
        if old.results < schema.results:
            found[overload] = old.results
        for argument, default in schema.defaults.items():
            if argument not in old.defaults:
                if default and set(old.defaults) <= set(schema.defaults):
                    found[f"{overload}({argument})"] = None
            elif _plain(old.defaults[argument]) != _plain(default):
                found[f"{overload}({argument})"] = old.defaults[argument]
    found |= {f"${name}": None for name in variables(newest) - release.words if not release.has_native_string(name)}
    found |= {f"backend {name}": None for name in VENDOR_BACKENDS if name not in release.strings}
    return found | {key: None for key, mark in MARKS.items() if newest.holds(mark) and not release.holds(mark)}


def derive(line: str, cann: str, sources: list[Path], newest: list[Package]) -> dict:
    pins, found = {}, {}
    for release in map(Package, sources):
        pins[release.version] = release.torch
        found[release.version] = {key: value for each in newest for key, value in differences(each, release).items()}
    shared = dict(sorted(set.intersection(*(set(each.items()) for each in found.values()))))
    own = {version: dict(sorted(found[version].items() - shared.items())) for version in found}
    return {
        "line": line,
        "cann": cann,
        "evidence": "Ascend/pytorch and Ascend/op-plugin, as released in these versions. See tools/derive_release.py.",
        "differences": shared,
        "versions": {version: {"torch": pins[version], "differences": own[version]} for version in sorted(found)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("line", help="as in the branch's name, such as 7.3.0")
    parser.add_argument("cann", help="from the vendor's COMPATIBILITY.md")
    parser.add_argument("sources", nargs="+", type=Path, help="one for each version of the line")
    parser.add_argument("--newest", action="append", required=True, type=Path)
    parser.add_argument("--output", type=Path, default=DATA / "releases", metavar="FOLDER")
    given = parser.parse_args()
    layer = derive(given.line, given.cann, given.sources, list(map(Package, given.newest)))
    write_file(given.output / f"{given.line}.json", json.dumps(layer, indent=1) + "\n")


if __name__ == "__main__":
    main()
