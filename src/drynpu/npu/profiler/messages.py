"""What the profiler says. As on the card, it reports its own trouble and lets the job go on."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

from drynpu.errors import say

HOST_TIME = "host time: drynpu ran this on the CPU, not on a card"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def warn(message: str) -> None:
    say(f"profiler: {message}")


@cache
def warn_once(message: str) -> None:
    warn(message)


def checked(name: str, value: _Result, is_valid: bool, fallback: _Result) -> _Result:
    if not is_valid:
        warn(f"Invalid parameter {name}: {value!r}. Using {fallback!r}.")
    return value if is_valid else fallback


def checked_flag(name: str, value: bool, fallback: bool = False) -> bool:
    return checked(name, value, isinstance(value, bool), fallback)


def never_raises(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            warn(f"Call {function.__name__} failed. {type(error).__name__}: {error}")
            return None

    return call
