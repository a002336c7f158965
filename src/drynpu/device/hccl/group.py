"""A group's calls as torch's works: their timeouts, and their coalescing."""

from __future__ import annotations

import threading
from datetime import timedelta

import torch.distributed as dist

from drynpu.device.hccl import bridge, checks
from drynpu.device.hccl.communicator import Communicator
from drynpu.device.hccl.options import Options, call_timeout, connect_timeout
from drynpu.device.hccl.request import Request


class _Batch:
    """One work for several calls. It ends when they all have, with the first error among them."""

    def __init__(self) -> None:
        self._promise, self.work = bridge.new_promise()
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
        bridge.complete(self._promise, self._error)


class Group:
    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        if not 0 <= rank < size:
            raise ValueError(f"hccl: there is no rank {rank} in a group of {size}.")
        self.rank, self.size, self.options = rank, size, options
        self.name = str(options.hccl_config.get("group_name", f"group_name_{options.group_id}"))
        self.extra_time = timedelta(0)  # for the next call only
        self._timeout = call_timeout(options)
        self._batch: _Batch | None = None
        self._is_failing = False
        ranks = options.global_ranks_in_group if len(options.global_ranks_in_group) == size else range(size)
        self.communicator = Communicator(store, rank, ranks, connect_timeout(options))

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self._timeout = call_timeout(self.options)

    def start(
        self, request: Request, timeout: timedelta | None = None, blocking: bool = False, card: int | None = None
    ) -> bridge.Handle:
        if self.communicator.card is None:
            checks.config(request, self.options.hccl_config)
        promise, work = bridge.new_promise(request.outputs or request.inputs)
        batch = self._batch
        timeout, self.extra_time = (timeout or self._timeout) + self.extra_time, timedelta(0)

        def done(error: str | None) -> None:
            is_news = not (batch or self._is_failing)  # a batch speaks for its calls, and one failure for a run of them
            self._is_failing = error is not None
            bridge.complete(promise, error, report_if_unseen=is_news)
            if batch:
                batch.finish_one(error)

        if batch:
            batch.add()
        try:
            self.communicator.start(request, timeout, blocking and not batch, card, done)
        except Exception:
            self._batch = None  # torch does not end a batch in which a call was refused
            raise
        return work

    def start_coalescing(self) -> None:
        self._batch = _Batch()

    def end_coalescing(self) -> bridge.Handle:
        batch, self._batch = self._batch or _Batch(), None
        batch.finish_one(None)
        return batch.work
