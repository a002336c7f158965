"""Under `--as-rank`, keeps torch from waiting for the ranks that are not run."""

from __future__ import annotations

import functools
import inspect
import os
import subprocess
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from drynpu.hccl.options import HostOptions
from drynpu.hccl.process_group import ProcessGroupHCCL
from drynpu.import_hooks import when_imported
from drynpu.shapes import notes
from drynpu.sizing import sizing

_KEPT = "gets its objects from another rank, which is not run, so this rank is assumed to have them already"


def leave_the_others_out() -> None:
    """torch would wait for them at the store, in gloo, and for the size of each object."""
    c10d: Any = distributed_c10d
    c10d.rendezvous = _meet_nobody
    c10d._store_based_barrier = c10d.monitored_barrier = dist.monitored_barrier = lambda *_, **__: None
    c10d.ProcessGroupGloo = _Gloo
    c10d._create_process_group_wrapper = lambda wrapped_pg, **_: wrapped_pg
    for name in ("broadcast_object_list", "scatter_object_list", "recv_object_list"):
        setattr(c10d, name, _keeping_objects(getattr(c10d, name)))
        setattr(dist, name, getattr(c10d, name))
    when_imported("torch.distributed.launcher.api", lambda api: setattr(api, "launch_agent", _launch_this_rank))
    # ZeRO-3 compares its order of modules with what rank 0 broadcasts, and the ranks are assumed to agree.
    when_imported(
        "deepspeed.runtime.zero.utils", lambda utils: setattr(utils, "assert_ints_same_as_other_ranks", lambda _: None)
    )


def _launch_this_rank(config: Any, entrypoint: Any, arguments: list[Any], *_: Any, **__: Any) -> dict[int, Any]:
    """For torchrun, which frameworks start by themselves when they see several cards."""
    result = None
    if callable(entrypoint):
        result = entrypoint(*arguments)
    else:
        words = [str(word).replace("${local_rank}", os.environ["LOCAL_RANK"]) for word in arguments]
        if status := subprocess.call([entrypoint, *words]):
            raise SystemExit(status if status > 0 else 128 - status)
    return {int(os.environ["RANK"]): result}


def _meet_nobody(url: str, rank: int = -1, size: int = -1, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
    # Another launcher, such as DeepSpeed's, gives each of its processes a rank.
    own_rank, ranks = map(int, map(os.environ.get, ("RANK", "WORLD_SIZE"), sizing().as_rank or (0, 1)))
    yield dist.HashStore(), own_rank if rank < 0 else rank, ranks if size < 0 else size


class _IsStandIn(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(getattr(instance, "options", None), HostOptions)


class _Gloo(metaclass=_IsStandIn):
    def __new__(
        cls, store: dist.Store, rank: int, size: int, timeout: timedelta, enable_reconfigure: bool = False
    ) -> Any:
        """torch lets a backend that cannot be reconfigured ignore that flag."""
        return ProcessGroupHCCL(store, rank, size, HostOptions())


def _keeping_objects(receive: Any) -> Any:
    signature = inspect.signature(receive)

    @functools.wraps(receive)
    def receive_or_keep(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        group, source, group_source = map(given.get, ("group", "src", "group_src"))
        is_source = dist.get_rank() == (source or 0) if group_source is None else dist.get_rank(group) == group_source
        if is_source and receive.__name__ != "recv_object_list":
            return receive(*args, **kwargs)
        notes.assumed(receive.__name__, _KEPT, notes.RUN_THE_SENDER)
        return source if receive.__name__ == "recv_object_list" else None

    return receive_or_keep
