"""The level in force: the process's, unless this thread is inside a scope."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from drynpu import core, enforce
from drynpu.determinism import capture, native

HIGHEST_LEVEL = 3
_FIRST_CANN_WITH_LEVEL_3 = (9, 2)
_SETTER = "a call of set_deterministic_level"


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.levels: list[int] = []
        self.marks: list[capture.Mark | None] = []  # for each that was opened while a graph was traced


_scopes = _Scopes()
_process_level = 0
why_no_level_3 = ""  # set for the releases of torch_npu that lack it
_torch_flag = torch._C._get_deterministic_algorithms


def checked(level: int) -> int:
    if isinstance(level, bool) or not (isinstance(level, int) or hasattr(level, "__index__")):
        raise TypeError(f"a deterministic level is an integer, not {type(level).__name__}")
    if not 0 <= level <= HIGHEST_LEVEL:
        raise RuntimeError(f"torch_npu.npu.set_deterministic_level supports configuring 0/1/2/3, not {level}.")
    if why_no_level_3 and level == 3:
        raise RuntimeError(f"set_deterministic_level currently only supports configuring 0/1/2: {why_no_level_3}")
    return next(known for known in range(HIGHEST_LEVEL + 1) if known == level)  # a constant, also for Dynamo


def _checked_as_the_vendor(level: int) -> int:
    """It takes Python's ints, True among them, and no other integer."""
    number = checked(int(level) if isinstance(level, bool) else level)
    if not isinstance(level, int):
        detail = f"an integer is required, not {type(level).__name__}"
        enforce.refuse("vendor-signature", operator="set_deterministic_level", detail=detail, cure="Pass int(level).")
    cann = core.profile().facts.cann_version
    if number == HIGHEST_LEVEL and tuple(map(int, cann.split(".")[:2])) < _FIRST_CANN_WITH_LEVEL_3:
        enforce.refuse("level-3-cann", detail=cann)
    return number


def set_deterministic_level(level: int) -> None:
    """Also switches `torch.use_deterministic_algorithms` to match, and warns when it does."""
    level = _checked_as_the_vendor(level)
    if level != current_level():
        capture.refuse_if_lost(_SETTER)
        if capture.graph_being_traced() is not None:
            capture.refuse(_SETTER, "make_fx")
    if level >= 2:
        native.load()
    if _torch_flag() != (level >= 1):
        warnings.warn(
            f"The deterministic level {level} conflicts with 'torch.use_deterministic_algorithms', "
            f"which has been configured to '{level >= 1}'.",
            stacklevel=2,
        )
        torch.use_deterministic_algorithms(level >= 1)
    _store(level)
    if level == 2:
        enforce.refuse("level-2-reach")
    warnings.warn("With a level set, please do not use 'torch.use_deterministic_algorithms' any more.", stacklevel=2)


capture.unscriptable(set_deterministic_level, _SETTER)


def current_level() -> int:
    """Follows torch's flag if that was changed later: off reads 0, and on reads at least 1."""
    if scopes := _scopes.levels:
        return scopes[-1]
    return (_process_level or 1) if _torch_flag() else 0


def read_level() -> int:
    """`current_level`, and as on the card, a level that torch's flag has overruled is forgotten."""
    if _process_level and not _torch_flag():
        _store(0)
    return current_level()


def _store(level: int) -> None:
    global _process_level
    _process_level = level
    if native.loaded:
        native.loaded.set_process_level(level)


def scope_depth() -> int:
    return len(_scopes.levels)


def scope_mark() -> capture.Mark | None:
    """Where the innermost scope began, if a graph was being traced."""
    return _scopes.marks[-1] if _scopes.marks else None


def push_scope(level: int, mark: capture.Mark | None = None) -> None:
    if level >= 1 and not native.loaded:
        native.load().set_process_level(_process_level)
    _scopes.levels.append(level)
    _scopes.marks.append(mark)
    _publish_scope()


def unwind_scopes(depth: int) -> None:
    del _scopes.levels[depth:], _scopes.marks[depth:]
    _publish_scope()


def _publish_scope() -> None:
    if native.loaded:
        native.loaded.set_scope_level(_scopes.levels[-1] if _scopes.levels else None)


@contextlib.contextmanager
def at_level(level: int) -> Iterator[None]:
    """Opens no scope if `level` is in force already, which spares level 1 the kernels' build."""
    if level == current_level():
        yield
        return
    depth = scope_depth()
    push_scope(level)
    try:
        yield
    finally:
        unwind_scopes(depth)
