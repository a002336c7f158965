"""Reads one release of torch_npu without importing it: from a wheel, or from a checkout of a branch."""

from __future__ import annotations

import ast
import re
import zipfile
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import yaml

_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions"
_OP_PLUGIN = "third_party/op-plugin/op_plugin"
_NATIVE = (".so", ".cpp", ".h")
Definition = ast.FunctionDef | ast.ClassDef


class Schema(NamedTuple):
    defaults: dict[str, str]  # by argument; empty where it has none
    results: int

    @classmethod
    def parse(cls, text: str) -> Schema:
        arguments, results = re.fullmatch(r"[^(]*\((.*)\) *-> *(.*)", text.strip()).groups()
        parts = (part.partition("=") for part in re.split(r",(?![^\[]*\])", arguments))
        defaults = {left.split()[-1]: value.strip() for left, _, value in parts if left.strip() not in ("", "*")}
        return cls(defaults, 0 if results == "()" else results.count(",") + 1)


class Package:
    def __init__(self, source: Path) -> None:
        self.source, self._bindings = source, {}
        self.has_native_string = cache(self._has_native_string)
        try:
            self.files = dict(_checkout(source) if source.is_dir() else _wheel(source))
        except (OSError, zipfile.BadZipFile) as error:
            raise SystemExit(f"cannot read {source}: {error}") from None
        if f"{_SCHEMAS}.yaml" not in self.files:
            raise SystemExit(f"{source} is neither a wheel of torch_npu nor a checkout of Ascend/pytorch")

    @cached_property
    def version(self) -> str:
        return re.search(r"__version__ = .([\w.]+)", self.files["torch_npu/version.py"].decode())[1]

    @cached_property
    def torch(self) -> str:
        """The torch that it pins."""
        metadata = b"".join(data for name, data in self.files.items() if name.endswith("/METADATA"))
        pin = re.search(r"^Requires-Dist: torch *\(?==(\d+\.\d+\.\d+)", metadata.decode(), re.M)
        return pin[1] if pin else self.version.partition(".post")[0]

    @cached_property
    def modules(self) -> dict[str, str]:
        """The file of each; none for a bare folder. The graph engines also answer to names at the top."""
        found = {}
        for path in map(PurePosixPath, self.files):
            if path.suffix == ".py":
                for parent in path.parents[:-1]:
                    found.setdefault(".".join(parent.parts), "")
                found[".".join(path.with_suffix("").parts).removesuffix(".__init__")] = str(path)
        engines = ("torch_npu.dynamo.torchair", "torch_npu.dynamo.npugraph_ex")
        return found | {
            name.removeprefix("torch_npu.dynamo."): found[name] for name in found if name.startswith(engines)
        }

    @cached_property
    def words(self) -> set[str]:
        """Every identifier in its Python."""
        return set(re.findall(r"\w+", self.python))

    def holds(self, text: bytes) -> bool:
        return any(text in data for data in self.files.values())

    def _has_native_string(self, text: str) -> bool:
        """Only its end counts, since a linker may keep "int16" as the end of "uint16"."""
        native = ((path.endswith(".so"), data) for path, data in self.files.items() if path.endswith(_NATIVE))
        return any(text.encode() + (b"\0" if is_built else b'"') in data for is_built, data in native)

    @cached_property
    def python(self) -> str:
        return "\n".join(data.decode(errors="replace") for name, data in self.files.items() if name.endswith(".py"))

    @cached_property
    def strings(self) -> set[str]:
        """The identifiers that its Python quotes: `setattr` or `globals()` may bind any of them."""
        return set(re.findall(r"""['"](\w+)['"(]""", self.python))

    @cached_property
    def assigned(self) -> set[str]:
        """Attributes that are set from outside, as `torch_npu.name = ...` does."""
        return set(re.findall(r"\w\.(\w+) = ", self.python))

    @cached_property
    def schemas(self) -> dict[str, Schema]:
        """The custom operators, by overload."""
        resolved = f"{_SCHEMAS}_by_codegen.yaml"
        names = [resolved] if resolved in self.files else [f"{_SCHEMAS}.yaml", "op_plugin_functions.yaml"]
        texts = [
            "npu::" + entry["func"]
            for name in names
            for section, entries in yaml.load(self.files[name], yaml.CSafeLoader).items()
            if section.startswith("custom")
            for entry in entries or ()
            if self._is_built(entry)
        ]
        return {text.partition("(")[0]: Schema.parse(text) for text in texts}

    def _is_built(self, entry: dict) -> bool:
        """A branch tags an operator with `all_version`, a range or a list of the torch versions that get it."""
        minor = int(self.torch.split(".")[1])
        tags = [entry[key] for key in ("op_api", "acl_op") if key in entry and self.source.is_dir()]
        for tag in tags:
            minors = [int(found or 999) for found in re.findall(r"v2\.(\d+)|newest", str(tag))]
            if tag == "all_version" or (minors[0] <= minor <= minors[-1] if isinstance(tag, list) else minor in minors):
                return True
        return not tags

    def bindings(self, module: str) -> dict[str, Definition | None]:
        """What a module's statements bind, with the definition where imports lead to one."""
        if module not in self._bindings:
            bound = self._bindings[module] = {}
            path = self.modules.get(module)
            for node in _statements(ast.parse(self.files[path]).body if path else ()):
                if isinstance(node, Definition):
                    bound[node.name] = node
                elif isinstance(node, ast.ImportFrom):
                    package = module.split(".") + ["__init__"] * path.endswith("__init__.py")
                    origin = ".".join([*(package[: -node.level] if node.level else ()), *filter(None, [node.module])])
                    theirs = self.bindings(origin)
                    for alias in node.names:
                        bound |= theirs if alias.name == "*" else {alias.asname or alias.name: theirs.get(alias.name)}
                elif isinstance(node, ast.Assign | ast.AnnAssign):
                    same = bound.get(node.value.id) if isinstance(node.value, ast.Name) else None
                    names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
                    bound |= {name.id: same for name in names if isinstance(name.ctx, ast.Store)}
        return self._bindings[module]


def _statements(body: list[ast.AST]) -> Iterator[ast.AST]:
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _statements(list(ast.iter_child_nodes(node)))


def _wheel(path: Path) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith((".py", ".yaml", ".so", "/METADATA")) and name.startswith("torch_npu"):
                yield name, archive.read(name)


def _checkout(root: Path) -> Iterator[tuple[str, bytes]]:
    """Under the names that a wheel would give the files."""
    if not (root / _OP_PLUGIN).is_dir():
        raise SystemExit(f"{root} lacks {_OP_PLUGIN}. Run there: git submodule update --init third_party/op-plugin")
    version = re.search(r"^\d[\w.]*", (root / "version.txt").read_text(encoding="utf-8"), re.M)[0]
    yield "torch_npu/version.py", f"__version__ = {version!r}".encode()
    yield "op_plugin_functions.yaml", (root / _OP_PLUGIN / "config/op_plugin_functions.yaml").read_bytes()
    for folder, place in (("torch_npu", "torch_npu"), (f"{_OP_PLUGIN}/python", "torch_npu/op_plugin")):
        for path in (root / folder).rglob("*.py"):
            yield f"{place}/{path.relative_to(root / folder)}", path.read_bytes()
    for folder in ("torch_npu", _OP_PLUGIN):
        for path in (root / folder).rglob("*"):
            if path.suffix in (*_NATIVE, ".yaml"):
                yield str(path.relative_to(root)), path.read_bytes()
