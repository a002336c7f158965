"""Lazy initialisation, and what a fork does to it."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from multiprocessing.util import register_after_fork

import torch

from drynpu import core, enforce
from drynpu.state import allocator_config, timelines


class _State:
    def __init__(self) -> None:
        self.initialized = False
        self.initializing = False
        self.in_bad_fork = False
        self.lock = threading.RLock()
        self.queued: list[Callable[[], object]] = []
        self.default_generators: tuple[torch.Generator, ...] = ()
        self.visible_devices: str | None = None  # as at initialisation; later changes are for child processes

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        if self.initialized:
            self.initialized, self.in_bad_fork = False, True
            core.native.require_lazy_init()


state = _State()
# multiprocessing's hook, as on the card: a bare os.fork() goes unnoticed.
register_after_fork(state, _State.after_fork)


def _visible_devices() -> str:
    return os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "") if state.visible_devices is None else state.visible_devices


def physical_id(index: int) -> int:
    """The id in the machine of the card that this process calls `npu:index`."""
    visible = re.findall(r"\d+", _visible_devices())
    return int(visible[index]) if index < len(visible) else index


def is_initialized() -> bool:
    return state.initialized


def init() -> None:
    _lazy_init()


def _is_in_bad_fork() -> bool:
    return state.in_bad_fork


def _lazy_call(cb: Callable[[], object]) -> None:
    """Run `cb` now if the device is initialised, or else when it is."""
    with state.lock:
        if not state.initialized:
            state.queued.append(cb)
            return
    cb()


def _lazy_init() -> None:
    if state.initialized:
        return
    with state.lock:
        if state.initialized or state.initializing:
            return
        if state.in_bad_fork:
            enforce.refuse("fork-after-init")
            state.in_bad_fork = False
        state.initializing = True
        try:
            _initialize()
            state.initialized = True
        finally:
            state.initializing = False
            if not state.initialized:
                core.native.require_lazy_init()


def _initialize() -> None:
    core.native.initialize()
    state.visible_devices = _visible_devices()
    if not state.default_generators:
        cards = range(core.native.card_count())
        allocator_config.apply_from_environment(cards)
        state.default_generators = tuple(torch.Generator(f"npu:{card}") for card in cards)
        for generator in state.default_generators:
            generator.seed()
            core.native.set_default_generator(generator)
    timelines.record([physical_id(card) for card in range(len(state.default_generators))])
    while state.queued:
        state.queued.pop(0)()
