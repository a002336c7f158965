"""The level in force: the process's, unless this thread is inside a scope."""

from __future__ import annotations

import contextlib
import operator
import threading
import warnings
from collections.abc import Iterator

import torch

from drynpu.determinism import native

HIGHEST_LEVEL = 3


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.levels: list[int] = []


_scopes = _Scopes()
_process_level = 0
_torch_flag = torch._C._get_deterministic_algorithms


def checked(level: int) -> int:
    if isinstance(level, bool) or not hasattr(level, "__index__"):
        raise TypeError(f"a deterministic level is an integer, not {type(level).__name__}")
    if not 0 <= level <= HIGHEST_LEVEL:
        raise RuntimeError(f"torch_npu.npu.set_deterministic_level supports configuring 0/1/2/3, not {level}.")
    return operator.index(level)


def set_deterministic_level(level: int) -> None:
    """Also switches `torch.use_deterministic_algorithms` to match, and warns when it does."""
    level = checked(level)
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
        native.loaded.drynpu_set_process_level(level)


def scope_depth() -> int:
    return len(_scopes.levels)


def push_scope(level: int) -> None:
    if level >= 1 and not native.loaded:
        native.load().drynpu_set_process_level(_process_level)
    _scopes.levels.append(level)
    _publish_scope()


def unwind_scopes(depth: int) -> None:
    del _scopes.levels[depth:]
    _publish_scope()


def _publish_scope() -> None:
    if native.loaded:
        native.loaded.drynpu_set_scope_level(_scopes.levels[-1] if _scopes.levels else -1)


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
