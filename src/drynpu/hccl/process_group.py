"""`ProcessGroupHCCL`: the backend as torch and its users see it."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from multiprocessing.util import Finalize
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend
from torch.distributed.constants import default_pg_timeout

from drynpu.hccl import bridge, exit_handlers, patches
from drynpu.hccl.communicator import Communicator
from drynpu.hccl.group import Group
from drynpu.hccl.members import Members
from drynpu.hccl.options import Options
from drynpu.hccl.request import OP_NAMES, Request
from drynpu.patching import require

# A process that exits may have failed, and then the other ranks wait for it in vain.
_EXIT_PATIENCE_SECONDS, _CRASH_PATIENCE_SECONDS = 60, 2
_numbers = itertools.count()
_groups: dict[int, Group] = {}
_backends: dict[int, Backend] = {}  # kept, so that torch hands back these very objects


class _IsHcclBackend(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return type(instance) is Backend and instance._get_backend_name() == "hccl"  # type: ignore[attr-defined]


class ProcessGroupHCCL(metaclass=_IsHcclBackend):
    """Makes a `Backend` that also has the members of `Members`."""

    def __new__(cls, store: dist.Store, rank: int, size: int, timeout: Options | timedelta = default_pg_timeout) -> Any:
        if isinstance(timeout, Options):
            options = timeout
        else:
            options = Options()
            options._timeout = timeout
        _prepare()
        number = next(_numbers)
        _groups[number] = Group(store, rank, size, options)
        _backends[number] = bridge.new_backend(number, store, rank, size)
        return _backends[number]

    Options = Options


def create_for_torch(group: Any, given: object) -> Any:
    """What init_process_group and new_group call. As on the card, another backend's options are dropped."""
    options = given if isinstance(given, Options) else Options()
    options.is_high_priority_stream = False
    options._timeout = group.timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_id = group.group_id
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, options)


@cache
def _prepare() -> None:
    require(patches.GROUPS)
    bridge.load(_issue)
    patches.add_backend_members((name for name in vars(Members) if not name.startswith("__")), _find_member)
    exit_handlers.append(partial(_close_all, os.getpid()))
    # A child that multiprocessing forked runs no exit handlers. One that it spawned may still use an idle group.
    Finalize(None, _close_all, (os.getpid(), Communicator.is_busy), exitpriority=0)


def _issue(
    number: int,
    name: str,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    peer: int,
    tag: int,
    output_splits: Sequence[int],
    input_splits: Sequence[int],
    card: int,
    reduce_op: int,
    factor: float | None,
    timeout_ms: int,
    blocking: bool,
) -> bridge.Handle:
    """Every call to a backend. The native side gives -1 for a number that a call does not have."""
    with torch._C.DisableTorchFunction():
        group = _groups.get(number)
        timeout = timedelta(milliseconds=timeout_ms) if timeout_ms > 0 else None
        if name in ("shutdown", "abort"):
            if group:
                del _groups[number], _backends[number]
                (group.communicator.close if name == "shutdown" else group.communicator.abort)()
        elif group is None:
            raise dist.DistBackendError(f"hccl: {name} was called on a process group that has been destroyed.")
        elif name == "set_timeout":
            group.set_timeout(timeout or default_pg_timeout)
        elif name == "start_coalescing":
            group.start_coalescing()
        elif name == "end_coalescing":
            return group.end_coalescing()
        else:
            op = OP_NAMES.get(reduce_op, "")
            request = Request(
                name, group.rank, group.size, outputs, inputs, peer, tag, output_splits, input_splits, op, factor
            )
            return group.start(request, timeout, blocking, card if card >= 0 else None)
        return bridge.new_promise()[1]  # the native side ignores it


def _find_member(backend: Backend, name: str) -> Any:
    for number, known in list(_backends.items()):
        if known is backend and not name.startswith("__") and hasattr(Members, name):
            return getattr(Members(_groups[number]), name)
    raise AttributeError(f"{type(backend).__name__!r} object has no attribute {name!r}")


def _close_all(owner: int, is_due: Callable[[Communicator], bool] = bool) -> None:
    """As on the card, pending calls end first. A thread still inside gloo would abort Python's shutdown."""
    if os.getpid() == owner:  # a forked child shares the sockets
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        has_crashed = error is not None and bool(getattr(error, "code", True))
        for communicator in filter(is_due, [group.communicator for group in _groups.values()]):
            communicator.close(_CRASH_PATIENCE_SECONDS if has_crashed else _EXIT_PATIENCE_SECONDS)
