"""Profiling that is switched on from outside a running job. It can be imported, and refuses when it is called."""

from __future__ import annotations

from drynpu.missing import refusing

_MODULE = "torch_npu.profiler.dynamic_profile"


def init(path: str) -> None:
    refusing(f"{_MODULE}.init")()


def start(config_path: str | None = None) -> None:
    refusing(f"{_MODULE}.start")()


def step() -> None:
    refusing(f"{_MODULE}.step")()


def set_state(state_step: dict[str, int]) -> None:
    refusing(f"{_MODULE}.set_state")()
