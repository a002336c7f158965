"""One call of an operator: its arguments under the schema's names, and the checks on them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from drynpu import enforce

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
UP_TO_8D = range(1, 9)


class Out(NamedTuple):
    """A result to come, contiguous. A size of None depends on the data."""

    shape: Sequence[Any]
    dtype: torch.dtype
    on_host: bool = False


def like(tensor: Tensor, dtype: torch.dtype | None = None) -> Out:
    return Out(tensor.shape, dtype or tensor.dtype)


def _spell(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(str, value))}]"
    return repr(value).removeprefix("torch.")


def either(choices: Collection[Any]) -> str:
    if isinstance(choices, range) and len(choices) > 2:
        return f"{choices[0]} to {choices[-1]}"
    *others, last = dict.fromkeys(map(_spell, choices))
    return f"{', '.join(others)} or {last}" if others else last


class Call:
    """Every check passes over an optional argument that was not given."""

    device: torch.device
    is_nested = True  # a step of another kernel, or only traced
    results: Sequence[Any]  # as planned, or in a backward as computed

    if TYPE_CHECKING:

        def __getattr__(self, argument: str) -> Any: ...

        def __setattr__(self, argument: str, value: Any) -> None: ...

    def __init__(self, operator: str, arguments: dict[str, Any]) -> None:
        self.__dict__.update(arguments)
        self.operator = operator

    def fail(self, problem: str) -> NoReturn:
        enforce.fail("fused-arguments", operator=self.operator, detail=problem)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.fail(problem)

    def require_on_card(self, condition: object, problem: str) -> None:
        """`require`, for a limit of the card's beyond which we can still compute."""
        if not (condition or self.is_nested):
            enforce.refuse("fused-limit", operator=self.operator, detail=problem)

    def refuse(self, option: str) -> NoReturn:
        raise NotImplementedError(f"{self.operator}: {option} is not implemented in drynpu.")

    def refuse_given(self, *names: str) -> None:
        for name in names:
            if self.given(name):
                self.refuse(name)

    def given(self, name: str) -> bool:
        value = getattr(self, name, None)
        return len(value) > 0 if isinstance(value, list) else value is not None

    def needs(self, *names: str, when: str = "") -> None:
        for name in names:
            self.require(self.given(name), f"{name} must be given {when}".rstrip())

    def forbids(self, *names: str, when: str) -> None:
        for name in names:
            self.require(not self.given(name), f"{name} must be None {when}")

    def one_of(self, name: str, choices: Collection[Any]) -> None:
        if (value := getattr(self, name)) is not None and value not in choices:
            self.fail(f"{name} must be {either(choices)}, but got {value!r}")

    def dimension(self, name: str, tensor: Tensor) -> int:
        self.one_of(name, range(-tensor.dim(), tensor.dim()))
        return int(getattr(self, name) % tensor.dim())

    def expect(
        self, name: str, dtypes: Collection[torch.dtype], *shapes: Sequence[Any], ranks: Collection[int] | None = None
    ) -> None:
        """Check a tensor, or each of a list, for one of `dtypes`, one of `shapes` and one of `ranks`."""
        value = getattr(self, name)
        for tensor in () if value is None else value if isinstance(value, list) else (value,):
            if tensor.dtype not in dtypes:
                self.fail(f"{name} must be {either(dtypes)}, but got {_spell(tensor.dtype)}")
            if ranks is not None and tensor.dim() not in ranks:
                self.fail(f"{name} should be {either(ranks)} dimensional, but got shape {_spell(tensor.shape)}")
            if shapes and not any(len(shape) == tensor.dim() and tensor.shape == tuple(shape) for shape in shapes):
                self.fail(f"unsupported {name} shape {_spell(tensor.shape)}: it must be {either(shapes)}")

    def expect_like(self, name: str, other: Tensor) -> None:
        self.expect(name, (other.dtype,), other.shape)

    def expect_broadcast(self, name: str, shape: Sequence[int]) -> None:
        own = getattr(self, name).shape
        if len(own) > len(shape) or any(a != b and a != 1 for a, b in zip(own[::-1], shape[::-1], strict=False)):
            self.fail(f"unsupported {name} shape {_spell(own)}: it must broadcast to {_spell(shape)}")

    def expect_within(self, name: str, values: Tensor, low: int, high: int) -> None:
        """The card reads stray memory at a bad index. This looks at the data, so it is for formulas only."""
        if values.numel() and not low <= int(values.min()) <= int(values.max()) < high:
            self.fail(f"{name} must hold values in [{low}, {high}), but has {int(values.min())} to {int(values.max())}")

    def allocate(self, zeroed: bool = False) -> list[Tensor]:
        """The planned tensors, for a formula that fills them piece by piece."""
        make = torch.zeros if zeroed else torch.empty
        return [make(out.shape, dtype=out.dtype, device=self.device) for out in self.results if isinstance(out, Out)]
