"""The `hccl` backend: HCCL's rules over gloo, on host aliases of the cards' memory.

A call passes from C++ through `bridge` to a `communicator`. `collectives` checks and describes it, `calls`
compares it with the other ranks', and `link` moves the data. None of these is imported until a group is made.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable
from typing import Any

import torch

from drynpu.sizing import sizing

exit_handlers: list[Callable[[], None]] = []


def register() -> None:
    """Called at boot."""
    if torch.distributed.is_available():
        from drynpu.hccl import patches

        torch.distributed.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
        patches.apply()
        if sizing().as_rank:
            from drynpu.hccl import absent

            absent.leave_the_others_out()
        # Registered now, so that they run after the program's own, which may still use a group.
        atexit.register(lambda: [handler() for handler in exit_handlers])


def _create(group: Any, options: object) -> Any:
    from drynpu.hccl.process_group import create_for_torch

    return create_for_torch(group, options)
