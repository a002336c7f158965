"""Bringing a group's ranks together through torch's store, and telling which of them did not come."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from drynpu.hccl.refusals import record

_NOTE_PATIENCE_SECONDS = 0.5


def host_id() -> str:
    """Equal for processes that share a loopback interface."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # on Linux, which tells apart containers and machines of the same name
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text()[:8], str(os.stat("/proc/self/ns/net").st_ino)]
    return "/".join(facts)


def machine_id() -> str:
    """Each agent of a launcher stands for a machine with cards of its own, even where they share a host."""
    return f"{host_id()}/{os.environ.get('GROUP_RANK') or os.environ.get('NODE_RANK') or 0}"


class Meeting:
    """One connection of a group. A store can outlive it, so each has keys of its own."""

    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int]) -> None:
        self._store = dist.PrefixStore(f"hccl/{store.add(f'hccl/meetings/{rank}', 1)}", store)
        self._rank = rank
        self._ranks = ranks
        self._has_store = True

    def connect(self, timeout: timedelta) -> Any:
        """A gloo backend among the ranks."""
        hosts = self._call_the_roll(timeout)
        store, size = dist.PrefixStore("gloo", self._store), len(self._ranks)
        gloo: Any = dist.ProcessGroupGloo
        if len(hosts) > 1 or os.environ.get("GLOO_SOCKET_IFNAME"):
            return gloo(store, self._rank, size, timeout)
        # Left to itself, gloo would listen on the address of the host's name.
        options = gloo._Options()
        options._timeout, options._devices = timeout, [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, self._rank, size, options)

    def _call_the_roll(self, timeout: timedelta) -> set[bytes]:
        keys = [f"host/{rank}" for rank in range(len(self._ranks))]
        self._store.set(keys[self._rank], host_id())
        deadline = time.monotonic() + timeout.total_seconds()
        pause = 0.001
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                absent = [
                    str(rank) for rank, key in zip(self._ranks, keys, strict=True) if not self._store.check([key])
                ]
                if absent:
                    text = (
                        f"hccl: rank {', '.join(absent)} of {list(self._ranks)} never arrived: timed out after "
                        f"{timeout.total_seconds():g} s. Every rank has to create the same groups, in the same order."
                    )
                    raise dist.DistBackendError(record("hccl-timeout", text)[0])
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return {self._store.get(key) for key in keys}

    def compare_last_calls(self, counts: dict[str, int], peers: Iterable[int]) -> dict[int, dict[str, int]]:
        """For a rank that is closing: how many calls of each kind it made, for the same of the peers that are too."""
        if self._has_store:
            with contextlib.suppress(RuntimeError):
                self._store.set(f"closing/{self._rank}", json.dumps(counts))
                keys = {peer: f"closing/{peer}" for peer in peers}
                return {
                    peer: json.loads(self._store.get(key)) for peer, key in keys.items() if self._store.check([key])
                }
        self._has_store = False  # it has gone with its rank, and each try would print a warning
        return {}

    def compare_notes(self, call: str) -> dict[int, str]:
        """After the link has failed: the call in which each rank was, for the ranks that are still there to say."""
        notes = {self._rank: call}
        keys = [f"failed/{rank}" for rank in range(len(self._ranks))]
        with contextlib.suppress(RuntimeError):  # the store may have died with its rank
            self._store.set(keys[self._rank], call)
            deadline = time.monotonic() + _NOTE_PATIENCE_SECONDS
            while not self._store.check(keys) and time.monotonic() < deadline:
                time.sleep(0.02)
            for rank, key in enumerate(keys):
                if rank != self._rank and self._store.check([key]):
                    notes[rank] = self._store.get(key).decode()
        return notes
