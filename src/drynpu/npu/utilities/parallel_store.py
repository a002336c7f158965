"""`ParallelStore`. The vendor's is a TCP store that scales to more ranks, and holds the same values."""

from __future__ import annotations

from datetime import timedelta

from torch.distributed import TCPStore


class ParallelStore(TCPStore):
    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 29500,
        world_size: int = -1,
        agent_run: bool = False,
        agent_pid: int = -1,
        is_server: bool = False,
        enable_tiered: bool = False,
        timeout: timedelta = timedelta(minutes=5),
        wait_workers: bool = True,
        multi_tenant: bool = False,
    ) -> None:
        """`agent_run`, `agent_pid` and `enable_tiered` choose a proxy on each host. Here every client goes direct."""
        members = world_size if world_size > 0 else None
        super().__init__(host, port, members, is_server, timeout, wait_workers, multi_tenant)
