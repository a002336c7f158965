"""One test for each dtype and format that a method is marked with."""

from __future__ import annotations

import inspect
import itertools
from functools import wraps
from typing import Any

import torch

from drynpu.npu.testing.skips import Test


class _Mark:
    attribute: str

    def __init__(self, *args: Any) -> None:
        if not args:
            raise RuntimeError(f"No {self.attribute} given")
        self.args = args

    def __call__(self, fn: Test) -> Test:
        setattr(fn, self.attribute, self.args)
        return fn


class Formats(_Mark):
    attribute = "formats"


class Dtypes(_Mark):
    attribute = "dtypes"

    def __init__(self, *args: torch.dtype) -> None:
        if not all(isinstance(dtype, torch.dtype) for dtype in args):
            raise RuntimeError(f"Unknown dtype in {args}")
        super().__init__(*args)


def _variant(method: Test, name: str, values: dict[str, Any]) -> Test:
    """A value goes to the parameter whose name holds its kind, as `npu_format` does."""
    parameters = inspect.signature(method).parameters
    arguments = {own: value for own in parameters for kind, value in values.items() if kind in own}
    if "device" in parameters:
        arguments["device"] = "npu"

    @wraps(method)
    def variant(self: object) -> Any:
        return method(self, **arguments)

    variant.__name__ = name
    return variant


def instantiate_tests(arg: Any = None, **kwargs: Any) -> Any:
    for name, method in list(vars(arg).items()):
        marks = {kind: getattr(method, f"{kind}s") for kind in ("dtype", "format") if hasattr(method, f"{kind}s")}
        if not marks:
            continue
        delattr(arg, name)
        for values in itertools.product(*marks.values()):
            own_name = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            setattr(arg, own_name, _variant(method, own_name, dict(zip(marks, values, strict=True))))
    return arg
