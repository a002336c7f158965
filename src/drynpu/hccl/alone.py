"""One rank with no others, for `--as-rank`. A call is checked, and ends at once as if all ranks had made it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from drynpu.core.kernel_scope import one_kernel
from drynpu.hccl.communicator import Communicator, Done, Job
from drynpu.hccl.request import Request
from drynpu.shapes import notes
from drynpu.shapes.bridge import is_hollow

_UNKNOWN = "gets its data from another rank, which is not run, so it is assumed to bring zeros"


class Alone(Communicator):
    def connect(self) -> None:
        pass

    def start(self, job: Job, blocking: bool, done: Done) -> None:
        request, memory = job.request, job.memory
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            _carry_out(request)
            if memory:
                memory.deliver()
        done(None, False)

    def close(self, patience: float = math.inf) -> None:
        pass


class AloneOnTheHost(Alone):
    def prepare(self, request: Request, timeout: timedelta, card: int | None) -> Job:
        nothing: Any = None
        return Job(request, "", ("", 0), nothing, nothing, -1, timeout, False)


@one_kernel
def _carry_out(request: Request) -> None:
    name = request.name
    outputs, inputs = ([_flat(tensor) for tensor in tensors] for tensors in (request.outputs, request.inputs))
    if name in ("barrier", "broadcast", "send") or all(map(_holds_nothing, outputs)):
        return
    if not inputs:
        notes.assumed(name, _UNKNOWN, notes.RUN_THE_SENDER)
    if name.startswith("all_gather") or name == "gather":
        # What each rank sends to this one is what this one sends to itself.
        sources: Iterator[Tensor] = itertools.cycle(inputs)
    elif name.startswith(("reduce_scatter", "all_to_all", "scatter")):
        sources = itertools.cycle(_own_parts(request, inputs))
    else:
        sources = iter(inputs)
    for output in outputs:
        _fill(output, next(sources, None))
        if request.op == "SUM" and output.dtype != torch.bool and request.peer in (-1, request.rank):
            output.mul_(request.size)


def _holds_nothing(tensor: Tensor) -> bool:
    return not tensor.numel() or (tensor.is_floating_point() and is_hollow(tensor))


def _flat(tensor: Tensor) -> Tensor:
    """In the order of its memory. gloo also takes a tensor with gaps, which then stays as it is."""
    return tensor.data.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)


def _own_parts(request: Request, inputs: Sequence[Tensor]) -> Iterator[Tensor]:
    if request.name in ("reduce_scatter", "all_to_all", "scatter"):
        yield from inputs[request.rank : request.rank + 1]
    elif splits := list(request.input_splits):
        row = inputs[0].numel() // max(sum(splits), 1)
        yield inputs[0].narrow(0, row * sum(splits[: request.rank]), row * splits[request.rank])
    else:
        for tensor in inputs:
            share = tensor.numel() // request.size
            yield tensor.narrow(0, share * request.rank, share)


def _fill(output: Tensor, source: Tensor | None) -> None:
    if source is None or not source.numel():
        output.zero_()
    elif output.numel() % source.numel() == 0:
        output.view(-1, source.numel()).copy_(source.clone())
    else:
        output.copy_(source.repeat(output.numel() // source.numel() + 1)[: output.numel()])
