"""The checks that HCCL makes of one rank's arguments. What they refuse is in `refusals`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from drynpu.hccl import refusals
from drynpu.hccl.refusals import refuse
from drynpu.hccl.request import Request
from drynpu.rules.evaluator import judge
from drynpu.state.formats import internal_format_of

_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def config(request: Request, hccl_config: Mapping[str, object]) -> None:
    """The card reads it at a group's first call."""
    for key, value in hccl_config.items():
        kind = refusals.CONFIG_TYPES.get(key, object)
        if not isinstance(value, kind):
            refuse("hccl-config-type", request, key=key, kind="string" if kind is str else "int")
        elif key == "hccl_exec_timeout" and isinstance(value, int) and value >= 2**31:
            refuse("hccl-config-timeout", request)


def carriable(request: Request) -> None:
    """What every call needs."""
    for tensor in request.tensors:
        if tensor.device.type != "npu" or tensor.layout != torch.strided:
            refuse("hccl-host-or-sparse", request)
        judge("hccl::any", {"tensor": tensor}, call=request, dtype=tensor.dtype)


def contiguous(request: Request, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not any(tensor.is_contiguous(memory_format=layout) for layout in _LAYOUTS):
            refuse("hccl-contiguous", request)
            request.stage(tensor)
        if tensor.storage_offset() and internal_format_of(tensor):
            refuse("hccl-format-offset", request)


def single(request: Request, tensors: Sequence[Tensor]) -> None:
    if len(tensors) != 1:
        refuse("hccl-one-tensor" if tensors else "hccl-empty-list", request)
    contiguous(request, tensors)


def alike(request: Request, tensors: Sequence[Tensor]) -> None:
    """A list's tensors may have any order of dimensions, but no gaps."""
    if not tensors:
        refuse("hccl-empty-list", request)
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            refuse("hccl-list-dtype", request)
        if not tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous():
            refuse("hccl-dense", request)
            request.stage(tensor)
        if tensor.device != tensors[0].device:
            refuse("hccl-list-card", request)


def one_card(request: Request, function: str) -> None:
    if len({tensor.device for tensor in request.tensors}) > 1:
        refuse("hccl-output-card", request, function=function)


def one_for_each_rank(request: Request, tensors: Sequence[Tensor], function: str = "scatter/gather") -> None:
    if len(tensors) != request.size:
        refuse("hccl-list-length", request, function=function)


def same_count(request: Request) -> None:
    if len({tensor.numel() for tensor in request.tensors}) > 1:
        refuse("hccl-list-size", request)


def peer(request: Request) -> None:
    if not 0 <= request.peer < request.size:
        refuse("hccl-peer", request, peer=request.peer, size=request.size)


def reducible(request: Request, function: str) -> None:
    tensor = request.inputs[0]
    facts = {"call": request, "function": function, "dtype": refusals.DTYPE_NAMES.get(tensor.dtype, tensor.dtype)}
    judge("hccl::reduce_scatter" if "scatter" in function else "hccl::reduce", {"tensor": tensor}, **facts)
    if request.op in refusals.REFUSED_OPS:
        refuse("hccl-reduce-op", request, op=request.op)
    if request.op == "PREMUL_SUM":
        judge("hccl::premul_sum", {"tensor": tensor}, **facts)


def split_counts(request: Request, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    """The number of elements in each rank's rows."""
    rows = tensor.size(0)
    if not splits:
        if rows % request.size:
            refuse("hccl-split-equal", request)
        splits = [rows // request.size] * request.size
    if len(splits) != request.size:
        refuse("hccl-split-count", request)
    if sum(splits) != rows or min(splits) < 0:
        refuse("hccl-split-sum", request)
    return [split * math.prod(tensor.shape[1:]) for split in splits]
