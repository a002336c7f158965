"""The calls that a recording makes. `tools/list_calls.py` writes them.

A call gives arguments by name. A tensor is `{"shape": ...}`, full of ones unless it has `values`, and of the dtype that
is being tried unless it has a `dtype`. `{"torch": NAME}` is a dtype or a memory format.
"""

from __future__ import annotations

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from drynpu.errors import DrynpuError

FILE = Path(__file__).with_name("calls.json")
TRIED = "T"  # stands for the dtype that is being tried
TRANSPOSED = "transposed"  # in the place of a dtype: the control's, with the last two axes swapped in memory
DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)
_OWNERS = re.compile(r"^((torch_npu|torch|ops|aten|npu|atb|tensor|nn|functional|f)(\.|::))*")

Call = Mapping[str, Any]


class Entry(NamedTuple):
    control: str  # the dtype in which its calls are known to be valid: float32, wherever the operator takes that
    calls: list[Call]
    steps: Iterable[str] = ()  # of a composite, on the host


class Trial(NamedTuple):
    operator: str  # an overload; with its namespace, unless that is aten
    call: int
    dtype: str


@cache
def entries() -> dict[str, Entry]:
    return {name: Entry(**entry) for name, entry in json.loads(FILE.read_bytes()).items()}


def trials(operators: Iterable[str]) -> Iterator[Trial]:
    """Each call's control comes first."""
    for operator in operators:
        entry = entries()[operator]
        for index, call in enumerate(entry.calls):
            yield from (Trial(operator, index, dtype) for dtype in dict.fromkeys((entry.control, *DTYPES)))
            if any(len(each.get("shape", ())) > 1 for value in call.values() for each in _leaves(value)):
                yield Trial(operator, index, TRANSPOSED)


def _leaves(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _dtype_of(leaf: Mapping[str, Any]) -> str:
    return str(leaf.get("dtype", TRIED) if "shape" in leaf else leaf.get("torch", ""))


def varied(call: Call) -> list[str]:
    """The arguments that take the dtype that is being tried."""
    return [name for name, value in call.items() if TRIED in map(_dtype_of, _leaves(value))]


def signature(call: Call) -> dict[str, str]:
    """Each tensor's dtype and rank, as in `T[2]`; and the words and switches, which tell an operator's calls apart."""
    found = {}
    for name, value in call.items():
        parts = [_dtype_of(leaf) + (f"[{len(leaf['shape'])}]" if "shape" in leaf else "") for leaf in _leaves(value)]
        if text := str(value) if isinstance(value, str | bool) else " ".join(parts):
            found[name] = text
    return found


def family(operator: str) -> str:
    name = operator.rpartition("::")[2].partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def select(texts: Iterable[str]) -> list[str]:
    """The overloads for names as people type them, with the kernels that they reach. With no name, all."""
    texts = list(texts)
    names = re.findall(r"[^\s,;]+", unicodedata.normalize("NFKC", " ".join(texts)))
    if texts and not names:
        raise DrynpuError("--only needs an operator's name, such as expm1 or max.dim.")
    chosen = {each for name in names for found in _named(name) for each in (found, *entries()[found].steps)}
    return [operator for operator in entries() if operator in chosen or not names]


def _named(typed: str) -> list[str]:
    name = _OWNERS.sub("", typed.lower().removesuffix("()"))
    bare = {operator: operator.rpartition("::")[2].lower() for operator in entries()}
    families = {operator: family(operator).lower() for operator in entries()}
    found = (
        [each for each in bare if families[each] == name.replace(".", "_")]
        or [each for each in bare if name in (bare[each], f"{bare[each]}.default", bare[each].partition(".")[0])]
        or [each for each in bare if families[each].replace("_", "") == re.sub(r"[._]", "", name)]
    )
    if not found:
        close = difflib.get_close_matches(name[:100], {*families.values()}, n=1)
        hint = "".join(f" Did you mean {match}?" for match in close)
        raise DrynpuError(f"--only: {typed!r} is no operator that is recorded.{hint} Give a name such as max.dim.")
    return found
