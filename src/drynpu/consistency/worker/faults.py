"""Breaks an API on purpose. A check that still passes proves nothing."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from drynpu.consistency.worker.facts import devices_in
from drynpu.consistency.worker.subject import Subject


class PlantedFault(RuntimeError):
    pass


@contextlib.contextmanager
def _empty_block() -> Iterator[None]:
    yield


def spoiled(value: Any) -> Any:
    """Something like the value, and wrong."""
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(Exception):
            return ~value if value.dtype == torch.bool else value + 1 if value.numel() else None
    elif type(value) in (bool, type(None)):
        return not value
    elif type(value) in (int, float, complex):
        return value + 1
    elif type(value) in (str, bytes):
        return value + ("?" if isinstance(value, str) else b"?")
    elif type(value) in (list, tuple):
        return type(value)([spoiled(item) for item in value] or [0])
    elif type(value) is dict:
        return {key: spoiled(item) for key, item in value.items()} or {0: 0}
    elif inspect.isfunction(value):
        return functools.wraps(value)(lambda *args, **kwargs: spoiled(value(*args, **kwargs)))
    elif isinstance(value, contextlib._GeneratorContextManager):
        return _empty_block()
    elif inspect.isgenerator(value):
        return (spoiled(item) for item in value)
    return None


def faults_of(subject: Subject) -> list[str]:
    """Those that would be faults in this API."""
    if subject.kind == "constant":
        return ["wrong"]
    # Of what __init__ makes, only an attribute that Python sets can be made wrong.
    has_result = not subject.initialises or (inspect.isfunction(subject.function) and not subject.does_nothing)
    return ["raises", *["wrong"] * has_result, *["nothing"] * (not subject.does_nothing)]


@dataclass
class Calls:
    count: int = 0
    with_tensors: int = 0
    on_device: int = 0


@contextlib.contextmanager
def planted(subject: Subject, fault: str, device: str, callers: str = "") -> Iterator[Calls]:
    """The API raises, gives a `wrong` result, or does `nothing`, unless its tensors are all off the device.

    With no fault, its calls are only counted. Given `callers`, a folder, only the calls made there count.
    """
    calls = Calls()

    def around(real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callers and not sys._getframe(2).f_code.co_filename.startswith(callers):
            return real(*args, **kwargs)
        devices = devices_in([args, kwargs])
        is_hit = not devices or device in devices
        calls.count += 1
        calls.with_tensors += bool(devices)
        calls.on_device += device in devices
        if is_hit and fault == "raises" and subject.kind != "constant":
            raise PlantedFault(f"{subject.name} was broken on purpose")
        if is_hit and fault in ("nothing", "raises"):
            return None
        result = real(*args, **kwargs)
        if not (is_hit and fault):
            return result
        if not subject.initialises:
            return spoiled(result)
        state = getattr(args[0], "__dict__", {})
        state.update({name: spoiled(value) for name, value in state.items() if not inspect.isroutine(value)})
        return None

    with subject.intercepted(around):
        yield calls
