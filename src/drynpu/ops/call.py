"""One call of an operator: its arguments under the schema's names, and the checks on them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from drynpu import enforce
from drynpu.ascend.dtypes import CARD_NAMES
from drynpu.ascend.kernel_names import ACL_FAILED, failure_text
from drynpu.ops.formats import is_tiled

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
UP_TO_8D = range(1, 9)
# The codes of a kernel's errors. A check that is given none is the adapter's, or its code is not known.
NULL_ARGUMENT, BAD_PARAMETER, NO_TILING, INNER_ERROR = 161001, 161002, 561002, 561103
_LONGEST_INNER_AXIS = 65535


class Out(NamedTuple):
    """A result to come, contiguous. A size of None depends on the data."""

    shape: Sequence[Any]
    dtype: torch.dtype
    on_host: bool = False


def like(tensor: Tensor, dtype: torch.dtype | None = None) -> Out:
    return Out(tensor.shape, dtype or tensor.dtype)


def broadcasts(own: Sequence[int], to: Sequence[int]) -> bool:
    return len(own) <= len(to) and all(a == b or a == 1 for a, b in zip(own[::-1], to[::-1], strict=False))


def _spell(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(str, value))}]"
    return repr(value).removeprefix("torch.")


def either(choices: Collection[Any]) -> str:
    if isinstance(choices, range) and len(choices) > 2:
        return f"{choices[0]} to {choices[-1]}" + (f" in steps of {choices.step}" if choices.step > 1 else "")
    *others, last = dict.fromkeys(map(_spell, choices))
    return f"{', '.join(others)} or {last}" if others else last


class Call:
    """Every check passes over an optional argument that was not given."""

    device: torch.device
    is_nested = True  # a step of another kernel, or only traced
    is_past_a_limit = False
    is_recorded = False  # as running on a card, in these dtypes
    results: Sequence[Any]  # as planned, or in a backward as computed

    if TYPE_CHECKING:

        def __getattr__(self, argument: str) -> Any: ...

        def __setattr__(self, argument: str, value: Any) -> None: ...

    def __init__(self, operator: str, arguments: dict[str, Any]) -> None:
        self.__dict__.update(arguments)
        self.operator = operator

    def _facts(self, problem: str, error_code: int, said: str = "") -> dict[str, Any]:
        is_about_the_data = hasattr(self, "results")  # which the card does not check
        failure = "" if is_about_the_data else failure_text(self.operator, error_code, said)
        facts = {"operator": self.operator, "detail": problem, "failure": failure}
        return facts | ({"code": ACL_FAILED} if failure and error_code else {})

    def fail(self, problem: str, error_code: int = 0, said: str = "") -> NoReturn:
        """`said` is the kernel's own phrase, where `problem` lacks it."""
        enforce.fail("fused-arguments", **self._facts(problem, error_code, said))

    def require(self, condition: object, problem: str, error_code: int = 0) -> None:
        if not condition:
            self.fail(problem, error_code)

    def require_on_card(self, condition: object, problem: str, error_code: int = 0, said: str = "") -> None:
        """`require`, for a limit of the card's beyond which we can still compute. The card stops at the first."""
        if not (self.is_nested or self.is_past_a_limit or condition):
            self.is_past_a_limit = True
            enforce.refuse("fused-limit", **self._facts(problem, error_code, said))

    def documented(self, what: str, size: int, choices: Collection[int]) -> None:
        """A limit on the operator's page that no report from a card confirms."""
        if not (self.is_nested or not isinstance(size, int) or size == 0 or size in choices):
            detail = f"{what} is {size}, and the vendor's docs allow {either(choices)}"
            enforce.refuse("documented-size", operator=self.operator, detail=detail)

    def differs(self, condition: object, what_the_card_does: str) -> None:
        if not self.is_nested and condition:
            enforce.refuse("fused-differs", operator=self.operator, detail=what_the_card_does)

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
                self._wrong_dtype(name, tensor, dtypes, FLOATS)
            if ranks is not None and tensor.dim() not in ranks:
                self.fail(f"{name} should be {either(ranks)} dimensional, but got shape {_spell(tensor.shape)}")
            if shapes and not any(len(shape) == tensor.dim() and tensor.shape == tuple(shape) for shape in shapes):
                self.fail(f"unsupported {name} shape {_spell(tensor.shape)}: it must be {either(shapes)}")

    def expect_index(
        self, name: str, dtype: torch.dtype, *shapes: Sequence[Any], ranks: Collection[int] | None = None
    ) -> None:
        """`expect`, where the card takes one width of integer and the formula takes both."""
        if (tensor := getattr(self, name)) is not None and tensor.dtype != dtype:
            self._wrong_dtype(name, tensor, (dtype,), INDICES)
        self.expect(name, INDICES, *shapes, ranks=ranks)

    def _wrong_dtype(
        self, name: str, tensor: Tensor, dtypes: Collection[torch.dtype], alike: Collection[torch.dtype]
    ) -> None:
        """Every formula computes with any of the dtypes that are `alike`, in the place of another."""
        problem = f"{name} must be {either(dtypes)}, but got {_spell(tensor.dtype)}"
        card_name = CARD_NAMES.get(_spell(tensor.dtype), tensor.dtype)
        said = f"AclNN_Parameter_Error(EZ1001): Tensor {name} not implemented for {card_name}. "
        if tensor.dtype not in alike or not any(dtype in alike for dtype in dtypes):
            self.fail(problem, BAD_PARAMETER, said)
        self.require_on_card(self.is_recorded, problem, BAD_PARAMETER, said)

    def expect_short_rows(self, *names: str) -> None:
        """The matmul kernels count along memory in 16 bits. Reports confirm it for matrices that are not in tiles."""
        for name in () if self.is_nested else names:
            for tensor in value if isinstance(value := getattr(self, name), list) else (value,):
                size = tensor.shape[-2 if tensor.stride(-2) == 1 != tensor.stride(-1) else -1]
                if is_tiled(tensor):
                    self.documented(f"the last dimension of {name}", size, range(1, _LONGEST_INNER_AXIS + 1))
                elif size > _LONGEST_INNER_AXIS:
                    problem = f"the last dimension of {name} in memory is {size}, and 65535 is the limit"
                    self.require_on_card(False, problem, BAD_PARAMETER, "AclNN_Parameter_Error(EZ1001): ")

    def expect_like(self, name: str, other: Tensor) -> None:
        self.expect(name, (other.dtype,), other.shape)

    def expect_broadcast(self, name: str, shape: Sequence[int]) -> None:
        own = getattr(self, name).shape
        if not broadcasts(own, shape):
            self.fail(f"unsupported {name} shape {_spell(own)}: it must broadcast to {_spell(shape)}")

    def expect_within(self, name: str, values: Tensor, low: int, high: int) -> None:
        """The card reads stray memory at a bad index. This looks at the data, so it is for formulas only."""
        if values.numel() and not low <= int(values.min()) <= int(values.max()) < high:
            self.fail(f"{name} must hold values in [{low}, {high}), but has {int(values.min())} to {int(values.max())}")

    def allocate(self, zeroed: bool = False) -> list[Tensor]:
        """The planned tensors, for a formula that fills them piece by piece."""
        make = torch.zeros if zeroed else torch.empty
        return [make(out.shape, dtype=out.dtype, device=self.device) for out in self.results if isinstance(out, Out)]
