"""What running a function changes, and `check_invariance` puts back."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from drynpu.determinism import guard

_ROOM_FOR_COMPILATIONS = 64


@contextlib.contextmanager
def observed() -> Iterator[None]:
    """For a run under hooks or a dispatch mode, which would make Dynamo give up on a compiled function for good."""
    is_compiler_loaded = "torch._dynamo" in sys.modules
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.compiler.set_stance("force_eager") if is_compiler_loaded else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def _compiling_freely() -> Iterator[None]:
    """The check's batch sizes must not use up the compilations after which a function runs eagerly."""
    with contextlib.ExitStack() as stack:
        if dynamo := sys.modules.get("torch._dynamo"):
            limits = ("recompile_limit", "accumulated_recompile_limit")
            raised = {name: getattr(dynamo.config, name) + _ROOM_FOR_COMPILATIONS for name in limits}
            stack.enter_context(dynamo.config.patch(raised))
        stack.enter_context(guard.uncounted())
        yield


class _Buffers:
    """Those of each module that is seen, such as the running statistics of a batch norm."""

    def __init__(self) -> None:
        self._saved: dict[Module, dict[str, tuple[Tensor, Tensor]]] = {}

    def save(self, root: Module, *_: Any) -> None:
        for module in root.modules() if root not in self._saved else ():
            if module not in self._saved:
                buffers = module.named_buffers(recurse=False)
                self._saved[module] = {
                    name: (each, each.to("cpu", copy=True)) for name, each in buffers if _has_values(each)
                }

    def restore(self) -> None:
        for module, buffers in self._saved.items():
            for name, (buffer, values) in buffers.items():
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)
                if buffer.shape == values.shape and not torch.equal(buffer.cpu(), values):
                    with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                        buffer.copy_(values)


def _has_values(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta


def _generator_states(devices: set[torch.device]) -> Callable[[], None]:
    """A function that puts them back."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
        devices = devices | {torch.device(accelerator.type, torch.accelerator.current_device_index())}
    host = torch.get_rng_state()
    others = {
        device: torch.get_device_module(device).get_rng_state(device) for device in devices if device.type != "cpu"
    }

    def restore() -> None:
        torch.set_rng_state(host)
        for device, saved in others.items():
            torch.get_device_module(device).set_rng_state(saved, device)

    return restore


@contextlib.contextmanager
def kept(fn: object, run: Callable[[], object], devices: set[torch.device]) -> Iterator[Callable[[], None]]:
    """Gives a function that puts everything back, and calls it at the end. `run` shows which modules `fn` uses."""
    buffers, restore_generators = _Buffers(), _generator_states(devices)

    def reset() -> None:
        buffers.restore()
        restore_generators()

    if isinstance(owner := getattr(fn, "__self__", fn), Module):
        buffers.save(owner)
    try:
        # Some compiled code cannot run eagerly. An error of the function's own comes again.
        with observed(), register_module_forward_pre_hook(buffers.save), contextlib.suppress(Exception):
            run()
        with _compiling_freely():
            yield reset
    finally:
        reset()
