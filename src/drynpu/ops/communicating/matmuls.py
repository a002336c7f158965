"""The two matrix products of tensor parallelism."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from drynpu.ops import packing
from drynpu.ops.call import HALVES, Call, Out
from drynpu.ops.communicating.groups import named_group
from drynpu.ops.registry import operator

_INNER_SIZES = range(256, 65535)


def _checked_result_dtype(call: Call) -> torch.dtype:
    call.one_of("world_size", (2, 4, 8, 16, 32))
    call.one_of("comm_mode", ("ai_cpu", "aiv"))
    call.one_of("comm_turn", (0,))
    quantised = call.x2_scale is not None
    call.require(call.comm_mode == "aiv" or not quantised, "When comm_mode is ai_cpu, quantization not supported")
    call.expect("self", (torch.int8,) if quantised else HALVES, ranks=(2,))
    call.expect("x2", (call.self.dtype,), ranks=(2,))
    (rows, inner), (other_inner, columns) = call.self.shape, call.x2.shape
    call.require(inner == other_inner, f"The K-axis of the two inputs must be equal, but got {inner} and {other_inner}")
    if call.comm_mode != "aiv":
        fits = _INNER_SIZES.start <= inner < _INNER_SIZES.stop
        call.require(fits, f"the K-axis must be in [{_INNER_SIZES.start}, {_INNER_SIZES.stop}), but got {inner}")
    call.expect("bias", HALVES, [columns])
    if not quantised:
        call.forbids("x1_scale", when="without x2_scale")
        return call.self.dtype  # type: ignore[no-any-return]
    call.expect("x1_scale", (torch.float32,), [rows, 1], [rows])
    call.expect("x2_scale", (torch.float32, torch.int64), [1, columns], [columns])
    call.one_of("output_dtype", HALVES)
    return torch.float16 if call.x2_scale.dtype == torch.int64 else call.output_dtype or torch.bfloat16


def _product(call: Call, left: Tensor, row_scale: Tensor | None) -> Tensor:
    """In float32."""
    if call.bias is not None and call.bias.any():
        call.refuse("a bias other than zero, which the card does not support,")
    if call.x2_scale is None:
        return left.float() @ call.x2.float()  # type: ignore[no-any-return]
    product = packing.integer_matmul(left, call.x2).float() * packing.unpack_scale(call.x2_scale)[0]
    return product if row_scale is None else product * row_scale.reshape(-1, 1)


def _plan_reduce_scatter(call: Call) -> list[Out]:
    dtype = _checked_result_dtype(call)
    call.one_of("reduce_op", ("sum",))
    call.require(call.self.shape[0] % call.world_size == 0, "The M-axis of the input should be divisible by world_size")
    return [Out((call.self.shape[0] // call.world_size, call.x2.shape[1]), dtype)]


@operator("npu_mm_reduce_scatter_base", _plan_reduce_scatter, limits="See [Several cards](distributed.md)")
def _mm_reduce_scatter(call: Call) -> Tensor:
    group = named_group(call, "hcom", "world_size")
    product = _product(call, call.self, call.x1_scale)
    share = product.new_empty(call.results[0].shape)
    dist.reduce_scatter(share, list(product.tensor_split(group.size())), group=group)
    return share


def _plan_all_gather(call: Call) -> list[Out]:
    dtype = _checked_result_dtype(call)
    call.one_of("gather_index", (0,))
    rows = call.self.shape[0] * call.world_size
    gathered = (rows, call.self.shape[1]) if call.gather_output else (0,)
    return [Out((rows, call.x2.shape[1]), dtype), Out(gathered, call.self.dtype)]


@operator("npu_all_gather_base_mm", _plan_all_gather, limits="See [Several cards](distributed.md)")
def _all_gather_mm(call: Call) -> tuple[Tensor, Tensor]:
    group = named_group(call, "hcom", "world_size")

    def gather(part: Tensor) -> Tensor:
        whole = part.new_empty(group.size(), *part.shape)
        dist.all_gather(list(whole), part.contiguous(), group=group)
        return whole.flatten(0, 1)

    left = gather(call.self)
    product = _product(call, left, None if call.x1_scale is None else gather(call.x1_scale))
    return product, left if call.gather_output else left.new_empty(0)
