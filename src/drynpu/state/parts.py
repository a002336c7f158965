"""Tells the core what each block of a card's memory is for, and which line made it. `findings/fit.py` reads the result.

A block starts with the label that its stack suggests. What outlives a backward pass is a gradient. Parameters and
optimizer state are found by a census of the live modules and optimizers, taken only when the peak has risen.
"""

from __future__ import annotations

import atexit
import ctypes
import itertools
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from drynpu import core
from drynpu.core.untraced import untraced
from drynpu.findings import locate, record
from drynpu.findings.fit import PEAK_TOTAL, Part
from drynpu.state import training

# By "module:function". The innermost frame that matches decides.
_BY_STACK = {
    Part.GATHERED: r"torch\.distributed\.fsdp\..*:(_?alloc_storage|init_all_gather_outputs)",
    Part.PARAMETERS: r"torch\.nn\.modules\.module:_apply",
    Part.GRADIENTS: r"deepspeed\.runtime\.zero\..*:_setup_for_real_optimizer",
    Part.COLLECTIVES: r"torch\.distributed\.(fsdp|_functional_collectives|distributed_c10d).*|torch\.nn\.parallel\..*"
    r"|deepspeed\.runtime\.zero\.(partition|stage).*:.*(gather|reduce|bucket|partition_grads).*",
    Part.TEMPORARIES: r"(torch\.optim|torch\.nn\.utils\.clip_grad|drynpu\.ops\.optimizer|transformers\.optimization).*"
    r"|deepspeed\.runtime\..*:step",
    Part.ACTIVATIONS: r"torch\.autograd.*|torch\.nn\.modules\.module:_call_impl",
}
_GROWTH_BETWEEN_CENSUSES = 1.02  # in the middle of a step

# By identity, since a module may define equality.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
_sheets: dict[int, memoryview] = {}  # the core writes to these
_counted_at: dict[int, int] = {}  # each card's peak at the latest census
_library = torch.library.Library("drynpu", "IMPL")


def watch() -> None:
    """From the moment that a launcher collects, which is before the program has a model."""
    _library.impl("locate", untraced(_locate), "CPU")
    record.on_change.append(_install)
    _install()


def _install() -> None:
    if record.recorder():
        _add_hooks()


@cache
def _add_hooks() -> None:
    restore: Any = nn.Module.__setstate__

    def restore_and_note(module: nn.Module, state: Any) -> None:  # for a copy, which registers nothing
        restore(module, state)
        _note_module(module)

    nn.Module.__setstate__ = restore_and_note  # type: ignore[method-assign]
    nn.modules.module.register_module_parameter_registration_hook(_note_module)
    nn.modules.module.register_module_buffer_registration_hook(_note_module)
    training.on_new_optimizer(lambda optimizer: _optimizers.setdefault(id(optimizer), optimizer))
    training.around_backward(_labelling_gradients)
    register_optimizer_step_post_hook(_after_a_step)
    os.register_at_fork(after_in_child=_stop)  # the sheets are the parent's
    atexit.register(_stop)
    atexit.register(take_census)


def keep(card: int, physical_id: int) -> None:
    sink = record.recorder()
    sheet = sink.sheet(physical_id) if sink else None
    _install()
    core.native.keep_sheet(card, ctypes.addressof(ctypes.c_char.from_buffer(sheet)) if sheet else 0)
    _sheets.pop(card, None)
    _counted_at.pop(card, None)
    if sheet:
        _sheets[card] = memoryview(sheet).cast("q")


def _stop() -> None:
    for card in _sheets:
        core.native.keep_sheet(card, 0)
    _sheets.clear()


def label(tensors: Iterable[Any], part: Part) -> None:
    if _sheets:
        core.native.label(list(_plain_tensors(tensors)), part)


def _note_module(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _modules[id(module)] = module


def _after_a_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        take_census(settles=True)


def _labelling_gradients(run_backward: Callable[[], Any]) -> Any:
    if not _sheets or torch._C._current_graph_task_id() >= 0:  # inside another, as under a checkpoint
        return run_backward()
    since = core.native.label_newer(0, Part.ACTIVATIONS)
    try:
        return run_backward()
    finally:
        core.native.label_newer(since, Part.GRADIENTS)
        take_census(_GROWTH_BETWEEN_CENSUSES)


def _locate() -> tuple[int, int, int]:
    take_census(_GROWTH_BETWEEN_CENSUSES)
    innermost, sink = sys._getframe().f_back, record.recorder()
    count = locate.frames_to_the_users(innermost) or 0
    frames = itertools.islice(locate.frames(innermost), count)
    suggested = (_part_made_in(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames)
    part = next((part for part in suggested if part is not None), Part.ACTIVATIONS)
    return sink.number_of(locate.places()) if sink else 0, part, count


@lru_cache(maxsize=4096)
def _part_made_in(module: str, function: str) -> Part | None:
    return next((part for part, pattern in _BY_STACK.items() if re.fullmatch(pattern, f"{module}:{function}")), None)


@untraced
def take_census(growth: float = 1, settles: bool = False) -> None:
    """Only the census at the end of a step `settles` a peak. Before that, tensors are still finding their roles."""
    peaks = {card: sheet[PEAK_TOTAL] for card, sheet in _sheets.items()}
    if not any(peak > _counted_at.get(card, 0) * growth for card, peak in peaks.items()):
        return
    _counted_at.update({card: peak - (not settles) for card, peak in peaks.items()})
    with torch._C.DisableTorchFunction():
        modules, optimizers = list(_modules.values()), list(_optimizers.values())
        held = [tensor for module in modules for tensor in [*module._parameters.values(), *module._buffers.values()]]
        stepped = [tensor for each in optimizers for group in each.param_groups for tensor in group["params"]]
        # DeepSpeed keeps a parameter's shard beside it, and gives the optimizer plain float32 copies.
        has_copies = any(tensor is not None and tensor.element_size() < 4 for tensor in held)
        label((getattr(tensor, "ds_tensor", tensor) for tensor in held), Part.PARAMETERS)
        label((each for each in stepped if isinstance(each, nn.Parameter) or not has_copies), Part.PARAMETERS)
        label([*stepped, *(list(optimizer.state.values()) for optimizer in optimizers)], Part.OPTIMIZER_STATE)
        label((each.grad for each in [*held, *stepped] if each is not None and each.is_leaf), Part.GRADIENTS)


def _plain_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):  # such as a DTensor
            yield from _plain_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, Tensor):
            yield value
        elif isinstance(value, dict | list | tuple):
            yield from _plain_tensors(list(value.values() if isinstance(value, dict) else value))
