"""The functions of `torch_npu.distributed`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from drynpu import enforce


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def reinit_process_group(group: Any = None, rebuild_link: bool = True) -> Any:
    """Connects the group's ranks anew, after a timeout for one. Every rank has to call it."""
    if not rebuild_link:  # resumes links that were suspended, which none here ever is
        return None
    group = group or distributed_c10d._get_default_group()
    if "hccl" in dist.get_backend_config(group):
        _backend(group).abort_hccl_comm("reinit")
    return group


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: list[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if not _takes_part("reduce_scatter_tensor_uneven", group, output, input):
        return None
    options = distributed_c10d.ReduceScatterOptions()
    options.reduceOp = op
    work = _backend(group).reduce_scatter_tensor_uneven(output, input, input_split_sizes or [], options)
    return _finish(work, async_op)


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if not _takes_part("all_gather_into_tensor_uneven", group, output, input):
        return None
    return _finish(_backend(group).all_gather_into_tensor_uneven(output, input, output_split_sizes or []), async_op)


def without_group_dst(gather: Callable[..., Any], place: int) -> Callable[..., Any]:
    """The vendor's `gather` and `gather_object` lack that argument, which torch's take in this place."""

    @wraps(gather)
    def as_the_vendors(*args: Any, **kwargs: Any) -> Any:
        is_torchs_call = sys._getframe(1).f_globals is vars(distributed_c10d)  # its gather_object's
        if ("group_dst" in kwargs or len(args) > place) and not is_torchs_call:
            detail = "got an unexpected keyword argument 'group_dst'"
            cure = "Pass dst=torch.distributed.get_global_rank(group, rank)."
            enforce.refuse("vendor-signature", operator=gather.__name__, detail=detail, cure=cure)
        return gather(*args, **kwargs)

    return as_the_vendors


def _backend(group: Any) -> Any:
    backend: Any = (group or distributed_c10d._get_default_group())._get_backend(torch.device("npu"))
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it


def _takes_part(name: str, group: Any, *tensors: Tensor) -> bool:
    if distributed_c10d._rank_not_in_group(group):
        distributed_c10d._warn_not_in_group(name)
        return False
    if any(tensor.device.type != "npu" for tensor in tensors):
        warnings.warn(f"{name} did nothing: its support is limited to those of type npu.", stacklevel=3)
        return False
    return True


def _finish(work: Any, async_op: bool) -> Any:
    if async_op:
        return work
    work.wait()
    return None
