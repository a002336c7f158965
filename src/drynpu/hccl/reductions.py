"""HCCL's reductions, on flat host tensors.

The order of a sum never depends on timing. In gloo's ring it does depend on the element's place in the tensor, so in
deterministic mode every element is summed in the order of the ranks instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from drynpu.hccl.link import Link, Parcels

_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
# The card refuses to reduce these. For a run that goes on: the host has no arithmetic in them either.
_COMPUTED_AS = {
    **dict.fromkeys((torch.uint16, torch.uint32), torch.int64),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
}


def all_reduce(link: Link, tensors: Sequence[Tensor], op: str, factor: float | None) -> None:
    for tensor in tensors:
        carried = _prepared(tensor, factor)
        if link.in_rank_order:
            _all_reduce_in_rank_order(link, carried, _native(op))
        else:
            link.all_reduce(carried, _native(op))
        _deliver(carried, tensor, op, link.size)


def reduce(link: Link, tensor: Tensor, root: int, op: str, factor: float | None) -> None:
    # gloo leaves partial sums in the other ranks' tensors, which the card does not touch.
    carried = _prepared(tensor if link.rank == root else tensor.clone(), factor)
    if link.in_rank_order:
        _all_reduce_in_rank_order(link, carried, _native(op))
    else:
        link.reduce(carried, _native(op), root)
    if link.rank == root:
        _deliver(carried, tensor, op, link.size)


def reduce_scatter(link: Link, outputs: Sequence[Tensor], sends: Parcels, op: str, factor: float | None) -> None:
    """Each rank collects the parts of its share, and combines them in the order of the ranks."""
    if dtype := _COMPUTED_AS.get(outputs[0].dtype):
        totals = [output.to(dtype) for output in outputs]
        reduce_scatter(link, totals, [[part.to(dtype) for part in parcel] for parcel in sends], op, factor)
        for output, total in zip(outputs, totals, strict=True):
            output.copy_(total)
        return
    if factor is not None:
        sends = [[(part * factor).to(part.dtype) for part in parcel] for parcel in sends]
    own = [part.reshape(-1) for part in sends[link.rank]]
    receives = [own if rank == link.rank else [torch.empty_like(part) for part in own] for rank in range(link.size)]
    link.exchange(sends, receives)
    combine = _COMBINE[_native(op)]
    for output, parts in zip(outputs, zip(*receives, strict=True), strict=True):
        total = parts[0]
        for rank in range(1, link.size):
            # The output may lie in the input, so only the last step writes it. Until then, a received part is reused.
            scratch = parts[1 if link.rank == 0 else 0]
            total = combine(total, parts[rank], out=output if rank == link.size - 1 else scratch)
        _deliver(total, output, op, link.size)


def _all_reduce_in_rank_order(link: Link, tensor: Tensor, op: str) -> None:
    shares = [[share] for share in tensor.tensor_split(link.size)]
    reduce_scatter(link, shares[link.rank], shares, op, None)
    link.exchange([shares[link.rank]] * link.size, shares)


def _native(op: str) -> str:
    return "SUM" if op in ("AVG", "PREMUL_SUM") else op


def _prepared(tensor: Tensor, factor: float | None) -> Tensor:
    if tensor.dtype in (torch.bool, torch.uint8, torch.int16):  # the first two as on the card; gloo lacks the third
        tensor = tensor.int()
    tensor = tensor.to(_COMPUTED_AS.get(tensor.dtype, tensor.dtype))
    return tensor if factor is None else tensor.copy_(tensor * factor)


def _deliver(total: Tensor, output: Tensor, op: str, size: int) -> None:
    if op == "AVG" and total.is_floating_point():
        total = torch.div(total, size, out=output if output.dtype == total.dtype else None)
    elif op == "AVG":
        total = total.div(size, rounding_mode="trunc")
    if total is not output:
        output.copy_(total)
