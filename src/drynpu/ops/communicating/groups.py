"""Finding a process group by the name that `get_hccl_comm_name` gave."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from drynpu.ops.call import Call


def named_group(call: Call, name_argument: str, size_argument: str) -> dist.ProcessGroup:
    name, card = getattr(call, name_argument), torch.device("npu")
    for group in dist.distributed_c10d._world.pg_map:
        backend: Any = group._get_backend(card) if card in group._device_types else None
        if hasattr(backend, "get_hccl_comm_name") and backend.get_hccl_comm_name(group.rank()) == name:
            call.one_of(size_argument, (group.size(),))
            return group
    call.fail(f"{name_argument} must come from get_hccl_comm_name of a live hccl group, but got {name!r}")
