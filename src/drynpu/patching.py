"""The one way in which drynpu changes torch's private names, any of which a newer torch may lack.

A patch that fails breaks no import. It marks its feature, and `require` refuses that feature where it is used.
"""

from __future__ import annotations

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from drynpu.errors import say
from drynpu.import_hooks import when_imported

COMPILE = "torch.compile on the npu"
INDUCTOR = "Inductor on the npu"
RANDOM_REPLAY = "recomputing a random operator in compiled code"
SCOPE_IN_TRAINING = "a deterministic scope with gradients enabled"

_modules: dict[str, set[str]] = defaultdict(set)  # by feature, those whose patches wait for their import
_faults: dict[str, str] = {}


def patch(module: str, feature: str, change: Callable[[Any], None]) -> None:
    """Calls `change` with the module, now or when that is imported."""

    def guarded(imported: Any) -> None:
        _modules[feature].discard(module)
        try:
            change(imported)
        except (AttributeError, ImportError, KeyError) as error:
            _note(feature, error)

    _modules[feature].add(module)
    when_imported(module, guarded)


def require(feature: str) -> None:
    for module in list(_modules[feature]):  # one that has gone would never be imported, and so never patched
        try:
            importlib.import_module(module)
        except ImportError as error:
            _note(feature, error)
    if feature in _faults:
        raise NotImplementedError(f"drynpu: {_faults[feature]}")


def _note(feature: str, error: Exception) -> None:
    if feature not in _faults:
        version = sys.modules["torch"].__version__
        _faults[feature] = f"{feature} does not work with torch {version} ({error}). Use an older torch."
        say(_faults[feature])
