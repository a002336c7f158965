"""The moments of training that torch has no hook for."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from drynpu.core.untraced import untraced


def on_new_optimizer(callback: Callable[[Optimizer], object]) -> None:
    make = Optimizer.__init__

    @wraps(make)
    def make_and_tell(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        callback(optimizer)

    Optimizer.__init__ = make_and_tell  # type: ignore[method-assign,assignment]


def around_backward(wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """`wrapper` is given the backward pass to run."""
    run_backward = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = untraced(
        lambda *args, **kwargs: wrapper(lambda: run_backward(*args, **kwargs))
    )
