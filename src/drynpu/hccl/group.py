"""A group's calls as torch's works: their timeouts, and their coalescing."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from datetime import timedelta

import torch.distributed as dist

from drynpu import core
from drynpu.findings import record
from drynpu.findings.fit import Part
from drynpu.hccl import bridge, checks
from drynpu.hccl.communicator import Communicator
from drynpu.hccl.options import HostOptions, Options, call_timeout, connect_timeout
from drynpu.hccl.request import Request
from drynpu.sizing import sizing
from drynpu.state import parts

_stream_numbers = itertools.count(1)


class _Batch:
    """One work for several calls. It ends when they all have, with the first error among them."""

    def __init__(self, stream: int) -> None:
        self.promise, self.work = bridge.new_promise(stream=stream)
        self._lock = threading.Lock()
        self._open = 1  # the calls, and the batch itself
        self._error: str | None = None

    def add(self) -> None:
        with self._lock:
            self._open += 1

    def finish_one(self, error: str | None) -> None:
        with self._lock:
            self._open -= 1
            self._error = self._error or error
            if self._open:
                return
        bridge.complete(self.promise, self._error)


def _transport(options: Options) -> type[Communicator]:
    if not sizing().as_rank:
        return Communicator
    from drynpu.hccl import alone

    return alone.AloneOnTheHost if isinstance(options, HostOptions) else alone.Alone


class Group:
    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"hccl: there is no rank {rank} in a group of {size}.")
        self.rank, self.size, self.options = rank, size, options
        self.name = str(options.hccl_config.get("group_name", f"group_name_{options.group_id}"))
        self.extra_time = timedelta(0)  # for the next call only
        self._timeout = call_timeout(options)
        self._batch: _Batch | None = None
        # As on the card: a stream for each peer's messages, and one for collectives and batches.
        self._streams: dict[int | None, int] = defaultdict(_stream_numbers.__next__)
        ranks = options.global_ranks_in_group if len(options.global_ranks_in_group) == size else range(size)
        self.communicator = _transport(options)(store, rank, ranks, connect_timeout(options))

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self._timeout = call_timeout(self.options)

    def start(
        self, request: Request, timeout: timedelta | None = None, blocking: bool = False, card: int | None = None
    ) -> bridge.Handle:
        if self.communicator.card is None:
            checks.config(request, self.options.hccl_config)
        batch, self._batch = self._batch, None  # torch does not end a batch in which a call was refused
        timeout, self.extra_time = (timeout or self._timeout) + self.extra_time, timedelta(0)
        results = request.outputs or request.inputs
        job = self.communicator.prepare(request, timeout, card)
        if not core.native.in_kernel():
            record.count_call("collectives", request.name)
        parts.label(request.tensors, Part.COLLECTIVES)
        self._batch = batch
        stream = self._streams[request.peer if request.is_message and not batch else None]
        promise, work = bridge.new_promise(results, job.card, stream, batch and batch.promise)

        def done(error: str | None, is_news: bool) -> None:
            bridge.complete(promise, error, report_if_unseen=is_news)
            if batch:
                batch.finish_one(error)

        if batch:
            batch.add()
        self.communicator.start(job, blocking and not batch, done)
        return work

    def start_coalescing(self) -> None:
        self._batch = _Batch(self._streams[None])

    def end_coalescing(self) -> bridge.Handle:
        batch, self._batch = self._batch or _Batch(self._streams[None]), None
        batch.finish_one(None)
        return batch.work
