"""Moves host tensors among a group's ranks, with gloo. Every method returns when the data has moved."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

Parcels = Sequence[Sequence[Tensor]]  # the tensors for, or from, each rank

# gloo's tags. Each carries its messages in order, and apart from the others'.
COLLECTIVES, TO_HIGHER_RANK, TO_LOWER_RANK, _UNUSED = range(4)
_ENVELOPE_BYTES = 1024
_LENGTH_BYTES = 4


class LinkError(Exception):
    """A rank died or did not answer. gloo cannot be used afterwards."""

    def __init__(self, cause: RuntimeError, peer: int | None) -> None:
        super().__init__(str(cause))
        self.peer = peer
        self.timed_out = "timed out" in str(cause).lower()


@dataclass
class Link:
    """gloo, for the time of one call."""

    gloo: Any
    rank: int
    size: int
    tag: int
    deadline: float
    in_rank_order: bool = False  # how the ranks have agreed to reduce

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        options = c10d.AllreduceOptions()
        options.reduceOp = getattr(c10d.ReduceOp, op)
        self._run(self.gloo.allreduce, tensor, options)

    def reduce(self, tensor: Tensor, op: str, root: int) -> None:
        options = c10d.ReduceOptions()
        options.reduceOp, options.rootRank = getattr(c10d.ReduceOp, op), root
        self._run(self.gloo.reduce, tensor, options)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self._run(self.gloo.broadcast, tensor.view(torch.uint8), options)

    def exchange(self, sends: Parcels, receives: Parcels) -> None:
        """Only a tensor that is not contiguous goes through a copy."""
        works: list[tuple[int, Any]] = []
        staged: list[tuple[Tensor, Tensor]] = []
        for peer, tensor in self._of_other_ranks(receives):
            buffer = tensor
            if not tensor.is_contiguous():
                buffer = tensor.new_empty(tensor.shape)
                staged.append((tensor, buffer))
            works.append((peer, self._post(self.gloo.recv, buffer, peer)))
        for peer, tensor in self._of_other_ranks(sends):
            works.append((peer, self._post(self.gloo.send, tensor.contiguous(), peer)))
        if sends:
            own = ([tensor for tensor in parcels[self.rank] if tensor.numel()] for parcels in (sends, receives))
            for source, target in zip(*own, strict=True):
                if not (source.data_ptr() == target.data_ptr() and source.stride() == target.stride()):
                    target.copy_(source.reshape(target.shape))
        for peer, work in works:
            try:
                work.wait(self._time_left())
            except RuntimeError as error:
                raise LinkError(error, peer) from None
        for tensor, buffer in staged:
            tensor.copy_(buffer)

    def swap(self, message: bytes, peers: Sequence[int]) -> list[bytes]:
        """Gives each peer the message, and returns theirs. gloo ends the process if a message outgrows its buffer."""
        whole = len(message).to_bytes(_LENGTH_BYTES, "little") + message
        envelope = whole[:_ENVELOPE_BYTES].ljust(_ENVELOPE_BYTES)
        firsts = self._swap_sized(envelope, dict.fromkeys(peers, _ENVELOPE_BYTES))
        ends = [_LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "little") for first in firsts]
        if max([len(whole), *ends]) > _ENVELOPE_BYTES:
            lengths = {peer: max(0, end - _ENVELOPE_BYTES) for peer, end in zip(peers, ends, strict=True)}
            rests = self._swap_sized(whole[_ENVELOPE_BYTES:], lengths)
            firsts = [first + rest for first, rest in zip(firsts, rests, strict=True)]
        return [received[_LENGTH_BYTES:end] for received, end in zip(firsts, ends, strict=True)]

    def _swap_sized(self, data: bytes, lengths: dict[int, int]) -> list[bytes]:
        # torch's own memory: gloo may drop these tensors on a thread that cannot take the GIL.
        outgoing, *incoming = (torch.empty(n, dtype=torch.uint8, device="cpu") for n in (len(data), *lengths.values()))
        ctypes.memmove(outgoing.data_ptr(), data, len(data))
        buffers = dict(zip(lengths, incoming, strict=True))
        ranks = range(self.size)
        self.exchange(
            [[outgoing] if rank in buffers else [] for rank in ranks],
            [[buffers[rank]] if rank in buffers else [] for rank in ranks],
        )
        return [ctypes.string_at(buffer.data_ptr(), buffer.numel()) for buffer in incoming]

    def _of_other_ranks(self, parcels: Parcels) -> Iterator[tuple[int, Tensor]]:
        for peer, parcel in enumerate(parcels):
            if peer != self.rank:
                yield from ((peer, tensor) for tensor in parcel if tensor.numel())

    def _post(self, operation: Any, tensor: Tensor, peer: int) -> Any:
        try:
            return operation([tensor], peer, self.tag)
        except RuntimeError as error:
            raise LinkError(error, peer) from None

    def _run(self, collective: Any, tensor: Tensor, options: Any) -> None:
        if self.size == 1 or not tensor.numel():
            return
        options.timeout = self._time_left()
        lent: Any = tensor.data
        try:
            collective([lent], options).wait()
        except RuntimeError as error:
            raise LinkError(error, None) from None
        # gloo's worker drops its tensor some time after the wait ends, and must not keep the card's memory till then.
        lent.set_()

    def _time_left(self) -> timedelta:
        return timedelta(seconds=max(self.deadline - time.monotonic(), 0.01))  # to gloo, zero means no limit


def hang_up(gloo: Any) -> None:
    """Fails every call that waits on this backend. gloo has no abort, but a timeout closes all its connections."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED).wait(timedelta(milliseconds=1))
