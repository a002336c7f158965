"""The warning for a call that a level cannot cover. The invariant kernels' library asks for it."""

from __future__ import annotations

import warnings

import torch

from drynpu.core.untraced import untraced

_REMEMBERED = 8

_library = torch.library.Library("drynpu", "FRAGMENT")
# What has been said under each of the latest lists of warning filters. `catch_warnings` makes a new list.
_said: list[tuple[object, set[str]]] = []


def register() -> None:
    """As an operator, and not a ctypes callback, so that an exception gets through."""
    _library.define("admit(int level, str call) -> ()")
    _library.impl("admit", untraced(_admit), "CPU")


def _admit(level: int, call: str) -> None:
    """Once for each call's name; but again for a test that listens, or after code that ignored it."""
    entry = next((entry for entry in _said if entry[0] is warnings.filters), (warnings.filters, set()))
    _said[:] = [entry, *(other for other in _said if other is not entry)][:_REMEMBERED]
    if call not in entry[1]:
        entry[1].add(call)
        message = f"drynpu: deterministic level {level} cannot keep its promise for {call}"
        warnings.warn(f"{message}: its bits may depend on the batch or on the number of threads.", stacklevel=2)
