"""Writes the table in docs/operators.md from the registry. With --check, fails if it is out of date."""

import re
import sys
from pathlib import Path

import drynpu
from drynpu.ascend.operators import NAMESPACES

PAGE = Path(__file__).parents[1] / "docs/operators.md"
MARKED = re.compile(r"(?<=<!-- Written by tools/write_operator_table.py -->\n).*?(?=<!-- End of the table -->)", re.S)


def table():
    drynpu.activate()
    import torch_npu  # noqa: F401
    from drynpu.ops.families import OPERATORS

    rows = ["| Operator | Backward | Limits and notes |", "|---|---|---|"]
    names = {name for name, namespace in NAMESPACES.items() if namespace != "aten"}
    for name in sorted(names, key=lambda name: (name.lstrip("_"), name)):
        overloads = [operator for operator in OPERATORS.values() if operator.name == name]
        backward = any(operator.backward for operator in [*overloads, OPERATORS.get(f"_{name}", overloads[0])])
        limits = ". ".join(operator.limits for operator in overloads if operator.limits)
        rows.append(f"| `{name}` | {'yes' if backward else ''} | {limits} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    old = PAGE.read_text(encoding="utf-8")
    new = MARKED.sub(lambda _: table(), old)
    if sys.argv[1:] == ["--check"]:
        sys.exit(None if new == old else "docs/operators.md is out of date: run `make operator-table`")
    draft = PAGE.with_suffix(".tmp")
    draft.write_text(new, encoding="utf-8")
    draft.replace(PAGE)
