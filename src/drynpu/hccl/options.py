"""`ProcessGroupHCCL.Options`, and what follows from it and from the environment."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Backend

from drynpu.determinism import levels
from drynpu.errors import DrynpuError


class Options(Backend.Options):
    """Most of these tune the card's streams and buffers. They are kept and can be read back, and change no value."""

    def __init__(self) -> None:
        super().__init__("hccl")
        self.op_timeout = timedelta(0)
        self.is_high_priority_stream = False
        self.global_ranks_in_group = []
        self.hccl_config: dict[str, int | str] = {}
        self.group_id = ""


class HostOptions(Options):
    """Under `--as-rank`, of a group that stands for one of gloo's, to which HCCL's rules do not apply."""

    group_name: Any = ""


def is_deterministic() -> bool:
    asked = os.environ.get("HCCL_DETERMINISTIC", "").strip().lower() in ("true", "strict", "1")
    return asked or levels.current_level() > 0


def connect_timeout(options: Options) -> timedelta:
    return _shortened(options._timeout, "HCCL_CONNECT_TIMEOUT", os.environ.get("HCCL_CONNECT_TIMEOUT"))


def call_timeout(options: Options) -> timedelta:
    if isinstance(seconds := options.hccl_config.get("hccl_exec_timeout"), int):
        return _shortened(options._timeout, "hccl_exec_timeout", str(int(seconds)))
    return _shortened(options._timeout, "HCCL_EXEC_TIMEOUT", os.environ.get("HCCL_EXEC_TIMEOUT"))


def _shortened(timeout: timedelta, name: str, text: str | None) -> timedelta:
    """Zero sets no limit of its own."""
    try:
        seconds = float(text) if text and text.strip() else 0
    except ValueError:
        raise DrynpuError(f"{name} is {text!r}, which is not a number of seconds.") from None
    return timedelta(seconds=seconds) if 0 < seconds < timeout.total_seconds() else timeout
