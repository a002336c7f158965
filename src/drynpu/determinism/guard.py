"""The Dynamo guard that ties a compiled frame to the level that it was traced at."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from drynpu import compat, enforce
from drynpu.determinism.levels import current_level

_is_counted = ContextVar("is_counted", default=True)
card_guards_too = ContextVar("card_guards_too", default=False)  # the frame that is being compiled


def NPU_DETERMINISTIC_LEVEL(builder: Any, guard: Any, *, level: int) -> None:
    """Module-level, so that `aot_compile` can pickle it. Dynamo shows its name as the guard's type."""
    reason = f"torch_npu.npu._get_deterministic_level() == {level}"
    # Between 0 and any other level torch's own flag changes, and Dynamo guards that on any device.
    card_misses_it = level > 0 and _is_counted.get() and not card_guards_too.get()

    def is_at_level(_: Any) -> bool:
        if (now := current_level()) != level and now > 0 and card_misses_it and _is_counted.get():
            enforce.refuse("level-unguarded")
        return now == level

    # A lambda on the root manager is also run under skip_guard_eval_unsafe.
    compat.add_lambda_guard(builder.guard_manager.root, is_at_level, reason)
    builder.guard_manager.npu_counted_at_level = level if _is_counted.get() else None


def _is_level_guard(guard: Any) -> bool:
    return getattr(guard.create_fn, "func", None) is NPU_DETERMINISTIC_LEVEL


def add_level_guard(guards: Any) -> None:
    from torch._dynamo.source import GlobalStateSource

    if not any(map(_is_level_guard, guards)):
        card_guards_too.set(False)
        guards.add(GlobalStateSource().make_guard(partial(NPU_DETERMINISTIC_LEVEL, level=current_level())))


def install_npu_deterministic_level_guard() -> bool:
    """Whether a frame is being traced. Every frame gets the guard anyway; calling this adds no second one."""
    context = torch._guards.TracingContext.try_get()
    if context is not None:
        add_level_guard(context.guards_context.dynamo_guards)
        card_guards_too.set(True)
    return context is not None


def keeping_level_guard(guard_filter: Callable[..., Sequence[bool]]) -> Callable[..., Sequence[bool]]:
    def keep(entries: Sequence[Any]) -> Sequence[bool]:
        kept = guard_filter(entries)
        if len(kept) != len(entries):
            return kept  # for Dynamo to refuse
        return [_is_level_guard(entry.orig_guard) or keep for entry, keep in zip(entries, kept, strict=True)]

    return keep


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """What is compiled meanwhile counts towards no level's recompile limit."""
    token = _is_counted.set(False)
    try:
        yield
    finally:
        _is_counted.reset(token)


def counts_at_current_level(cache_entry: Any) -> bool:
    return getattr(cache_entry.guard_manager, "npu_counted_at_level", current_level()) == current_level()
