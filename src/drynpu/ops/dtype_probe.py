"""The dtypes that a fused operator takes, as its plan states them. For `drynpu rules OPERATOR`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any, NoReturn

import torch

from drynpu.ascend.operators import SCHEMAS
from drynpu.ops.call import Call
from drynpu.ops.families import OPERATORS


class _Probe(Call):
    """Notes what each argument is expected to be, and passes over the other checks for as long as it can."""

    expected: dict[str, frozenset[torch.dtype]]

    def expect(self, name: str, dtypes: Collection[torch.dtype], *_: Any, **__: Any) -> None:
        self.expected.setdefault(name, frozenset(dtypes))

    def require(self, *_: Any, **__: Any) -> None:
        pass

    def fail(self, problem: str, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(problem)


def _expected(overload: str, arguments: list[Any], dtype: torch.dtype) -> dict[str, frozenset[torch.dtype]]:
    tensor = torch.empty(16, 16, 16, dtype=dtype, device="meta")
    guesses = {"Tensor": tensor, "List[Tensor]": [tensor], "int": 1, "float": 1.0, "bool": False}
    values = {
        each.name: each.default_value if each.has_default_value() else guesses.get(str(each.type)) for each in arguments
    }
    operator, probe = OPERATORS[overload], _Probe(overload, {**values, "expected": {}})
    with contextlib.suppress(Exception):  # the arguments are only guessed
        (operator.plan or operator.formula)(probe)
    return probe.expected


def leading_dtypes(overload: str) -> tuple[str, list[str]] | None:
    """The first tensor's name, and its dtypes under the default options. None if the plan hides them."""
    text = next(schema.text for schema in SCHEMAS if schema.overload == overload)
    arguments = torch._C.parse_schema(text).arguments
    one, other = (_expected(overload, arguments, dtype) for dtype in (torch.float16, torch.bfloat16))
    name = next((each.name for each in arguments if "Tensor" in str(each.type)), "")
    if name in one and one[name] == other.get(name):
        return name, [str(dtype).removeprefix("torch.") for dtype in one[name]]
    return None
