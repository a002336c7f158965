"""The arguments that PyTorch's ModuleInfo and OptimizerInfo tables have for a class, as source."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch

from drynpu.consistency.worker.literals import source_of
from drynpu.consistency.worker.loading import provide_expecttest

_MAX_SAMPLES = 12


def _sources(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"args": [*map(source_of, args)], "kwargs": {name: source_of(value) for name, value in kwargs.items()}}


def constructions(cls: type) -> list[dict[str, Any]]:
    """A module's also has `forward`, the arguments to call it with."""
    provide_expecttest()
    found = []
    torch.manual_seed(0)
    with contextlib.suppress(Exception):  # the tables need numpy
        if issubclass(cls, torch.optim.Optimizer):
            for info in importlib.import_module("torch.testing._internal.common_optimizers").optim_db:
                for sample in info.optim_inputs_func(device="cpu") if info.optim_cls is cls else ():
                    found.append({**_sources([], sample.kwargs), "args": ["list(trained.parameters())"]})
        else:
            for info in importlib.import_module("torch.testing._internal.common_modules").module_db:
                options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}
                for sample in info.module_inputs_func(info, **options) if info.module_cls is cls else ():
                    made, used = sample.constructor_input, sample.forward_input
                    found.append({**_sources(made.args, made.kwargs), "forward": _sources(used.args, used.kwargs)})
    return found[:: len(found) // _MAX_SAMPLES + 1]
