"""Counts optimizer steps, for `--steps` and for a shapes-only run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from drynpu.guard import stopping, watch
from drynpu.state import training


class StepCounter:
    """The job stops at its next pass through a model, so that it first ends the step: it logs, and steps its others."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._backwards = 0
        self._is_done = False
        # Each optimizer's steps, and the backwards before its latest.
        self._taken: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        training.on_new_optimizer(lambda optimizer: self._taken.setdefault(optimizer, (0, 0)))
        training.around_backward(self._count_backward)
        register_optimizer_step_pre_hook(_outside_graphs(self._before_a_step))
        register_optimizer_step_post_hook(_outside_graphs(self._after_a_step))

    def _count_backward(self, run_backward: Callable[[], Any]) -> Any:
        self._before_a_pass()
        self._backwards += 1
        watch.run.lacks_values = True
        return run_backward()

    def _next_count(self, optimizer: Optimizer) -> int:
        """DeepSpeed calls an optimizer once for each part of the parameters, and that is one step."""
        steps, backwards = self._taken.get(optimizer, (0, 0))
        return steps if steps and 0 < backwards == self._backwards else steps + 1

    def _before_a_step(self, optimizer: Optimizer, *_: Any) -> None:
        stopping.insist()
        if self._limit and self._next_count(optimizer) > self._limit:
            self._stop()

    def _after_a_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._taken[optimizer] = self._next_count(optimizer), self._backwards
        stopping.progress.steps = max(stopping.progress.steps, self._taken[optimizer][0])
        watch.run.lacks_values = True
        if self._limit and not self._is_done and all(steps >= self._limit for steps, _ in self._taken.values()):
            self._is_done = True
            torch.nn.modules.module.register_module_forward_pre_hook(_outside_graphs(self._before_a_pass))

    def _before_a_pass(self, *_: Any) -> None:
        stopping.insist()
        if self._is_done:
            self._stop()

    def _stop(self) -> None:
        stopping.stop(f"after {self._limit} optimizer step{'s' * (self._limit != 1)}, as asked", as_asked=True)


def _outside_graphs(hook: Any) -> Any:
    return torch._disable_dynamo(lambda *args: hook(*args))
