"""Process groups for tests built on torch's MultiProcessTestCase."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from drynpu.npu.testing.skips import Test
from drynpu.state.devices import device_count, set_device
from drynpu.state.random import manual_seed


def init_pg(backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://") -> None:
    if backend not in ("hccl", "gloo"):
        raise RuntimeError(f"backend must be hccl or gloo, but got {backend!r}")
    if backend == "hccl" and device_count() < world_size:
        raise RuntimeError(f"Need at least {world_size} cards, but there are {device_count()}")
    torch.distributed.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)
    if backend == "hccl":
        set_device(rank)


def with_comms(func: Test) -> Test:
    @wraps(func)
    def in_a_group(self: Any, *args: Any, **kwargs: Any) -> None:
        init_pg("hccl" if device_count() >= self.world_size else "gloo", self.world_size, self.rank, self.file_name)
        manual_seed(0)
        func(self, *args, **kwargs)
        self.destroy_pg()

    return in_a_group
