"""The questions that frameworks put to CANN's Python module. As there, a status of 0 means success."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

from drynpu.findings import spool
from drynpu.settings import Settings


def machine() -> Settings:
    if folder := spool.find():
        spool.restore_settings(folder)
    return Settings.read()


def init(config_path: str | None = None) -> int:
    if config_path:
        _refuse("acl.init with a configuration file")
    return 0


def finalize() -> int:
    return 0


def get_soc_name() -> str:
    return machine().chip.name


def get_device_count() -> tuple[int, int]:
    """Reads ASCEND_RT_VISIBLE_DEVICES as the device does, in core/native/streams/cards.cpp."""
    installed, visible = machine().devices, os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return installed, 0
    listed = re.match(r"[0-9]+(,[0-9]+)*", visible)
    ids: list[int] = []
    for card in map(int, listed[0].split(",") if listed else ()):
        if ids and card <= ids[-1]:
            return 0, 0
        if card >= installed:
            break
        ids.append(card)
    return len(ids), 0


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> NoReturn:
    """vllm-ascend imports it at its start."""
    _refuse("acl.rt.memcpy")


def _message(name: str) -> str:
    return f"{name} is not implemented in drynpu, whose acl only counts and names the cards. Use torch.npu."


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(_message(name))


def attribute_hook(module: str) -> Callable[[str], NoReturn]:
    def lacking(name: str) -> NoReturn:
        raise AttributeError(_message(f"{module}.{name}"))

    return lacking


def yield_to_namesake() -> bool:
    """`acl` is also a common name for access control. A module of that name that is not CANN's takes our place."""
    others = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, "_drynpu_overlay.py"))]
    spec = PathFinder.find_spec("acl", others)
    if not (spec and spec.origin and spec.loader) or any(Path(spec.origin).parent.glob("acl.*so")):
        return False
    sys.modules["acl"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["acl"])
    return True
