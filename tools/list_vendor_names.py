"""Writes src/drynpu/ascend/names.txt from checkouts of the vendor's two repositories.

python tools/list_vendor_names.py PYTORCH_CHECKOUT OP_PLUGIN_CHECKOUT
"""

import ast
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

TARGET = Path(__file__).parents[1] / "src/drynpu/ascend/names.txt"
HEADER = """\
# Names in Ascend/pytorch and Ascend/op-plugin. See tools/list_vendor_names.py.
# A module ends in a slash, and a name in the __all__ of a module of torch_npu.npu ends in a star.
"""


def python_names(checkout: Path) -> Iterator[str]:
    for path in (checkout / "torch_npu").rglob("*.py"):
        parts = path.relative_to(checkout).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if "csrc" in parts or (len(parts) > 3 and parts[1] in ("_inductor", "profiler")):
            continue
        module = ".".join(parts)
        yield from {f"{module}/", f"{'.'.join(parts[:2])}/"}  # a folder need not have an __init__.py
        if parts[1:2] in ((), ("npu",)) and len(parts) <= 3:
            yield from (f"{module}.{name}" for name in (*defined_names(path), *exported_names(path)))
        if parts[1:2] == ("npu",):
            yield from (f"{module}.{name}*" for name in exported_names(path))


def further_names(checkout: Path) -> Iterator[str]:
    """What `torch_npu` and `torch_npu.npu` get from elsewhere, so that a name which they lack is surely a mistake."""
    package = checkout / "torch_npu/npu"
    for node in ast.parse((package / "__init__.py").read_bytes()).body:
        names = [target.id for target in ast.walk(node) if isinstance(target, ast.Name) and is_set(node, target)]
        if isinstance(node, ast.ImportFrom) and node.level:
            names = [alias.asname or alias.name for alias in node.names]
        if names == ["*"]:
            source = package / f"{node.module}.py"
            names = [*exported_names(source)] or [*defined_names(source)]
        yield from (f"torch_npu.npu.{name}" for name in names if not name.startswith("_"))
    operators = re.findall(r'\.define\(\s*"(\w+)', (package / "graphs.py").read_text(encoding="utf-8"))
    lazy = exported_names(checkout / "torch_npu/_init/core/_exports.py", "_LAZY_PYTHON_SYMBOLS")
    yield from (f"torch_npu.{name}" for name in (*operators, *lazy, "ParallelStore"))


def is_set(statement: ast.stmt, name: ast.Name) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(name.ctx, ast.Store)


def defined_names(path: Path) -> Iterator[str]:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("__"):
            yield node.name


def exported_names(path: Path, variable: str = "__all__") -> Iterator[str]:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable:
            yield from ast.literal_eval(node.value)


def operator_names(schemas: Path) -> Iterator[str]:
    custom = re.search(r"^custom:.*?(?=^(?!custom)\w+:|\Z)", schemas.read_text(encoding="utf-8"), re.M | re.S)
    assert custom
    return (f"torch_npu.{name}" for name in re.findall(r"- func: (\w+)", custom[0]))


def atb_names(op_plugin: Path) -> Iterator[str]:
    """The operators of the Ascend Transformer Boost library, and the modules that bind them."""
    source = op_plugin / "op_plugin/python/atb/_atb_ops.py"
    yield from ("torch_npu.atb/", "torch_npu.op_plugin.atb/", "torch_npu.op_plugin.atb._atb_ops/")
    yield from (f"torch_npu.{name}" for name in exported_names(source, "API_LIST"))
    yield from (f"torch_npu.atb.{name}" for name in exported_names(source, "ATB_API_LIST"))


def main(pytorch: Path, op_plugin: Path) -> None:
    signatures = json.loads((pytorch / "test/torch_npu_schema.json").read_bytes())
    dtypes = (pytorch / "torch_npu/csrc/custom_dtype/Init.cpp").read_text(encoding="utf-8")
    names = {
        *("torch_npu._C/", "torch_npu.op_plugin/", "torch_npu.version/", "torch_npu.Format"),
        *python_names(pytorch),
        *further_names(pytorch),
        *atb_names(op_plugin),
        *(name for name in signatures if re.fullmatch(r"torch_npu(\.[a-z_]\w*)*\.\w+", name)),
        *(f"torch_npu.{name}" for name in re.findall(r'(?:\.value|_static)\(\s*"(\w+)"', dtypes)),
        *operator_names(pytorch / "torch_npu/csrc/aten/npu_native_functions.yaml"),
        *operator_names(op_plugin / "op_plugin/config/op_plugin_functions.yaml"),
    }
    names -= {name[:-1] for name in names if name.endswith("*")}
    TARGET.write_text(HEADER + "\n".join(sorted(names)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
