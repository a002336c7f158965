"""Each of HCCL's calls: its checks, then the transfer that carries it out on host aliases.

Reductions of whole tensors and broadcast are gloo's own. The rest are exchanges, which land in the caller's memory:
gloo lacks them, or has them only for equal sizes and through a copy.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from drynpu.core.aliases import on_host
from drynpu.hccl import checks, reductions
from drynpu.hccl.link import Link, Parcels
from drynpu.hccl.refusals import refuse
from drynpu.hccl.request import Request, dtype_name
from drynpu.state.options import are_compatible_impl_enabled


@dataclass
class Transfer:
    sends: Parcels = ()
    receives: Parcels = ()
    run: Callable[[Link], None] | None = None  # by default, the exchange of those two
    terms: dict[str, object] = field(default_factory=dict)
    shapes: list[list[int]] = field(default_factory=list)


def transfer_for(request: Request) -> Transfer:
    checks.carriable(request)
    return _PLANNERS[request.name](request)


def _flat(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors as HCCL sees them: in the order of their memory."""
    return [alias.as_strided((alias.numel(),), (1,)) for alias in on_host(tensors)]


def _each(tensors: Sequence[Tensor]) -> Parcels:
    return [[tensor] for tensor in tensors]


def _only(request: Request, tensors: list[Tensor]) -> Parcels:
    return [tensors if rank == request.peer else [] for rank in range(request.size)]


def _nothing(request: Request) -> Parcels:
    return [[]] * request.size


def _in_equal_parts(request: Request, tensors: Sequence[Tensor]) -> Parcels:
    return list(zip(*(flat.tensor_split(request.size) for flat in _flat(tensors)), strict=True))


def _in_splits(request: Request, tensor: Tensor, splits: Sequence[int]) -> Parcels:
    counts = checks.split_counts(request, tensor, splits)
    return _each(_flat([tensor])[0].split_with_sizes(counts))


def _elementwise(request: Request, run: Callable[[Link], None] | None = None) -> Transfer:
    """For calls in which every rank has the same tensors."""
    tensors = request.inputs or request.outputs
    terms: dict[str, object] = {"dtype": dtype_name(tensors[0]), "shape": [tensor.numel() for tensor in tensors]}
    return Transfer(run=run, terms=terms, shapes=[list(tensor.shape) for tensor in tensors])


def _scattered_reduction(request: Request, sends: Parcels) -> Transfer:
    outputs = _flat(request.outputs)
    return Transfer(
        sends,
        [outputs] * request.size,
        lambda link: reductions.reduce_scatter(link, outputs, sends, request.op, request.factor),
    )


def _barrier(request: Request) -> Transfer:
    return Transfer()  # agreeing on the call is the barrier


def _broadcast(request: Request) -> Transfer:
    checks.single(request, request.inputs)
    checks.peer(request)
    (tensor,) = _flat(request.inputs)
    return _elementwise(request, lambda link: link.broadcast(tensor, request.peer))


def _all_reduce(request: Request) -> Transfer:
    checks.single(request, request.inputs)
    return _all_reduce_coalesced(request)


def _all_reduce_coalesced(request: Request) -> Transfer:
    if len(request.inputs) != 1 or not request.inputs[0].is_contiguous():
        checks.alike(request, request.inputs)
    checks.reducible(request, "allreduce")
    tensors = _flat(request.inputs)
    return _elementwise(request, lambda link: reductions.all_reduce(link, tensors, request.op, request.factor))


def _reduce(request: Request) -> Transfer:
    checks.single(request, request.inputs)
    checks.peer(request)
    checks.reducible(request, "reduce")
    (tensor,) = _flat(request.inputs)
    return _elementwise(request, lambda link: reductions.reduce(link, tensor, request.peer, request.op, request.factor))


def _check_gathered(request: Request) -> None:
    checks.alike(request, request.outputs)
    checks.one_for_each_rank(request, request.outputs)
    checks.one_card(request, "scatter/gather")
    if len({tensor.shape for tensor in request.outputs}) == 1:
        checks.same_count(request)


def _all_gather(request: Request) -> Transfer:
    checks.single(request, request.inputs)
    _check_gathered(request)
    return Transfer([on_host(request.inputs)] * request.size, _each(on_host(request.outputs)))


def _all_gather_into_tensor(request: Request) -> Transfer:
    for output, tensor in zip(request.outputs, request.inputs, strict=True):
        if output.dtype != tensor.dtype:
            refuse("hccl-gather-dtype", request)
        if output.numel() != tensor.numel() * request.size:
            refuse("hccl-gather-size", request)
    checks.contiguous(request, request.tensors)
    return Transfer([_flat(request.inputs)] * request.size, _in_equal_parts(request, request.outputs))


def _all_gather_into_tensor_uneven(request: Request) -> Transfer:
    checks.contiguous(request, request.tensors)
    if request.outputs[0].dtype != request.inputs[0].dtype:
        refuse("hccl-gather-dtype", request)
    return Transfer(
        [_flat(request.inputs)] * request.size, _in_splits(request, request.outputs[0], request.output_splits)
    )


def _all_gather_coalesced(request: Request) -> Transfer:
    refuse("hccl-all-gather-coalesced", request)
    outputs, count = on_host(request.outputs), len(request.inputs)
    receives = [outputs[start : start + count] for start in range(0, len(outputs), count)]
    return Transfer([on_host(request.inputs)] * request.size, receives)


def _gather(request: Request) -> Transfer:
    checks.single(request, request.inputs)
    checks.peer(request)
    sends = _only(request, on_host(request.inputs))
    if request.rank != request.peer:
        return Transfer(sends, _nothing(request))
    _check_gathered(request)
    if not are_compatible_impl_enabled():
        warnings.warn("HCCL doesn't support gather: the card runs all_gather in its place.", stacklevel=1)
    return Transfer(sends, _each(on_host(request.outputs)))


def _scatter(request: Request) -> Transfer:
    checks.single(request, request.outputs)
    checks.peer(request)
    receives = _only(request, on_host(request.outputs))
    if request.rank != request.peer:
        return Transfer(_nothing(request), receives)
    checks.one_for_each_rank(request, request.inputs)
    checks.one_card(request, "scatter/gather")
    checks.same_count(request)
    return Transfer(_each(on_host(request.inputs)), receives)


def _reduce_scatter(request: Request) -> Transfer:
    checks.single(request, request.outputs)
    checks.alike(request, request.inputs)
    checks.one_card(request, "reduce_scatter")
    checks.reducible(request, "reduce_scatter")
    inputs, count = on_host(request.inputs), request.outputs[0].numel()
    if len({tensor.shape for tensor in inputs}) > 1:
        checks.one_for_each_rank(request, inputs, "reduce_scatter")
    elif len(inputs) != request.size or inputs[0].numel() != count:
        # The card joins equal tensors, then cuts or pads them to an output for each rank. Its own tests rely on that.
        joined = torch.cat([tensor.reshape(-1) for tensor in inputs])
        fitted = torch.nn.functional.pad(joined, (0, count * request.size - len(joined)))
        inputs = list(fitted.tensor_split(request.size))
    return _scattered_reduction(request, _each(inputs))


def _reduce_scatter_tensor(request: Request) -> Transfer:
    checks.contiguous(request, request.tensors)
    for output, tensor in zip(request.outputs, request.inputs, strict=True):
        if output.dtype != tensor.dtype:
            refuse("hccl-scatter-dtype", request)
        if tensor.numel() != output.numel() * request.size:
            refuse("hccl-scatter-size", request)
    if len(request.inputs) != 1:
        checks.alike(request, request.inputs)
    checks.reducible(request, "_reduce_scatter_base")
    return _scattered_reduction(request, _in_equal_parts(request, request.inputs))


def _reduce_scatter_tensor_uneven(request: Request) -> Transfer:
    checks.contiguous(request, request.tensors)
    if request.outputs[0].dtype != request.inputs[0].dtype:
        refuse("hccl-gather-dtype", request)
    checks.reducible(request, "reduce_scatter_tensor_uneven")
    return _scattered_reduction(request, _in_splits(request, request.inputs[0], request.input_splits))


def _all_to_all(request: Request) -> Transfer:
    checks.one_for_each_rank(request, request.outputs, "alltoall")
    checks.one_for_each_rank(request, request.inputs, "alltoall")
    checks.contiguous(request, request.tensors)
    checks.one_card(request, "alltoall")
    return Transfer(_each(on_host(request.inputs)), _each(on_host(request.outputs)))


def _all_to_all_single(request: Request) -> Transfer:
    checks.contiguous(request, request.tensors)
    (output,), (tensor,) = request.outputs, request.inputs
    is_even = not (request.input_splits or request.output_splits)
    if is_even and (output.numel(), output.dtype) != (tensor.numel(), tensor.dtype):
        refuse("hccl-all-to-all-size", request)
    if not (output.ndim and tensor.ndim):
        refuse("hccl-all-to-all-scalar", request)
    receives = _in_splits(request, output, request.output_splits)
    sends = _in_equal_parts(request, [tensor]) if is_even else _in_splits(request, tensor, request.input_splits)
    return Transfer(sends, receives)


def _send_or_recv(request: Request) -> Transfer:
    checks.single(request, request.tensors)
    checks.peer(request)
    matched = _elementwise(request)
    # HCCL ignores tags and pairs messages in order, so with unequal tags the wrong message would arrive.
    matched.terms["tag"] = request.tag
    matched.sends, matched.receives = _only(request, _flat(request.inputs)), _only(request, _flat(request.outputs))
    return matched


def _recv_any_source(request: Request) -> Transfer:
    refuse("hccl-any-source", request)
    return _send_or_recv(request)


_PLANNERS: dict[str, Callable[[Request], Transfer]] = {
    "barrier": _barrier,
    "broadcast": _broadcast,
    "all_reduce": _all_reduce,
    "all_reduce_coalesced": _all_reduce_coalesced,
    "reduce": _reduce,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _all_gather_into_tensor,
    "all_gather_into_tensor_uneven": _all_gather_into_tensor_uneven,
    "all_gather_coalesced": _all_gather_coalesced,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter_tensor,
    "reduce_scatter_tensor_uneven": _reduce_scatter_tensor_uneven,
    "all_to_all": _all_to_all,
    "all_to_all_single": _all_to_all_single,
    "send": _send_or_recv,
    "recv": _send_or_recv,
    "recv_any_source": _recv_any_source,
}
