"""Opens the checkpoints of release 0.1.0, whose pickles name modules under this one. `old_names.tsv` has them."""

from __future__ import annotations

import importlib
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch  # noqa: F401  (it boots the device, which cannot happen in the middle of one of the device's modules)

_LINES = Path(__file__).with_name("old_names.tsv").read_text(encoding="utf-8").splitlines()[1:]
# By old name, the module that has it today.
MOVED = {
    f"{__name__}.{old}.{name}": f"drynpu.{new}"
    for old, new, names in (line.split("\t") for line in _LINES)
    for name in names.split()
}


def _find(module: str, name: str) -> Any:
    if f"{module}.{name}" not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(MOVED[f"{module}.{name}"]), name)


for _module in {name.rsplit(".", depth)[0] for name in MOVED for depth in (1, 2)}:
    vars(sys.modules.setdefault(_module, ModuleType(_module))).update(__path__=[], __getattr__=partial(_find, _module))
__path__: list[str] = []
