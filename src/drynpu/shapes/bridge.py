"""The Python side of `native/`, which is built for the first shapes-only run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, Protocol, TypeVar, cast

import torch
from torch import Tensor

from drynpu.core import Bridge
from drynpu.core.untraced import untraced

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_library = torch.library.Library("aten", "IMPL")


class Executor(Protocol):
    def set_hollow_from(self, size: int, /) -> None: ...
    def install_allocator(self) -> int: ...
    def take_over(self, kinds: dict[str, list[str]], /) -> None: ...
    def content(self, tensor: Tensor, /) -> Literal["true", "made up", "hollow"]: ...
    def content_of_storage(self, storage: torch.UntypedStorage, /) -> str: ...
    def make_up(self, tensor: Tensor, value: float, /) -> None: ...
    def vouch_for(self, tensor: Tensor, is_true: bool, /) -> None: ...
    def exchange_quiet(self, is_on: bool, /) -> bool: ...


native = cast(Executor, Bridge("drynpu_shapes"))


def is_true(tensor: Tensor) -> bool:
    return native.content(tensor) == "true"


def is_hollow(tensor: Tensor) -> bool:
    return native.content(tensor) == "hollow"


def made_up(tensor: Tensor, value: float = 1) -> Tensor:
    """Hollow if it is large, and otherwise filled."""
    native.make_up(tensor, float(value))
    return tensor


def without_repeats(tensor: Tensor, like: Tensor) -> Tensor:
    """Cut to one element along each axis on which `like` is expanded, so that it can be written."""
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For our own reads, which are not the program's."""
    before = native.exchange_quiet(True)
    try:
        yield
    finally:
        native.exchange_quiet(before)


def table(key: str) -> Callable[..., Callable[[_Kernel], _Kernel]]:
    """A decorator that enters a kernel for some overloads. It gets the operator first. `operators.h` has the keys."""

    def enter(*overloads: str) -> Callable[[_Kernel], _Kernel]:
        def record(kernel: _Kernel) -> _Kernel:
            for overload in overloads:
                name, _, variant = overload.partition(".")
                # Some came with later releases of torch.
                if op := getattr(getattr(torch.ops.aten, name, None), variant or "default", None):
                    _library.impl(overload, _with_operator(kernel, op), key)
            return kernel

        return record

    return enter


def _with_operator(kernel: Callable[..., Any], op: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with quietly():
            return kernel(op, *args, **kwargs)

    return untraced(call)
