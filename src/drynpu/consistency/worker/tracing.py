"""Watches whether a test really calls an API."""

from __future__ import annotations

import inspect
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from drynpu.consistency.worker.describe import walk


class Tracer:
    """`reached` holds, for each name, whether it was called. A name that cannot be watched is left out."""

    def __init__(self, names: list[str]) -> None:
        self.reached: dict[str, bool] = {}
        self._python: dict[CodeType, list[tuple[str, type | None]]] = {}
        self._compiled: dict[str, list[tuple[str, Any, type | None]]] = {}
        for name in names:
            found, last = walk(name), name.rpartition(".")[2]
            if len(found) <= name.count(".") or len(found) < 2:
                continue
            parent, target = found[-2:]
            owner = parent if inspect.isclass(parent) else None
            if inspect.isclass(target):
                owner, target = target, vars(target).get("__init__") or vars(target).get("__new__")
            elif owner:
                target = inspect.getattr_static(owner, last, target)
            target = inspect.unwrap(getattr(target, "fget", target))
            if inspect.isfunction(target):
                self._python.setdefault(target.__code__, []).append((name, owner))
            elif (inspect.isbuiltin(target) or inspect.ismethoddescriptor(target)) and not last.startswith("__"):
                if inspect.isclass(found[-1]) or not hasattr(target, "__name__"):
                    continue
                self._compiled.setdefault(target.__name__, []).append((name, target, owner))
            else:
                continue
            self.reached[name] = False

    def _notice(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            for name, owner in self._python.get(frame.f_code, ()):
                self.reached[name] |= _is_called_on(frame, owner)
        elif event == "c_call":
            for name, target, owner in self._compiled.get(argument.__name__, ()):
                self.reached[name] |= argument is target or bool(owner and isinstance(argument.__self__, owner))

    def __enter__(self) -> Tracer:
        threading.setprofile(self._notice)
        sys.setprofile(self._notice)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        threading.setprofile(None)


def _is_called_on(frame: FrameType, owner: type | None) -> bool:
    """An inherited method counts only on the class that was asked about."""
    first = frame.f_code.co_varnames[:1]
    if owner is None or first not in (("self",), ("cls",)):
        return True
    receiver = frame.f_locals.get(first[0])
    return owner in getattr(receiver if first == ("cls",) else type(receiver), "__mro__", ())
