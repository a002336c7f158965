"""A batched matmul that permutes its operands and its result."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops import packing
from drynpu.ops.call import FLOATS, Call, Out
from drynpu.ops.registry import operator

_ORDERS = {"perm_x1": ([0, 1, 2], [1, 0, 2]), "perm_x2": ([0, 1, 2], [0, 2, 1]), "perm_y": ([1, 0, 2],)}


def _plan(call: Call) -> list[Out]:
    for name, orders in _ORDERS.items():
        setattr(call, name, order := getattr(call, name) or orders[0])
        call.require(order in orders, f"{name} should be {' or '.join(map(str, orders))}, but got {order}")
    for name in ("input", "weight"):
        dtype = getattr(call, name).dtype
        call.require(dtype in FLOATS, f"{name}'s type supported for float16, float32 and bfloat16, but now is {dtype}")
    call.expect("input", FLOATS, ranks=(3,))
    call.expect("weight", (call.input.dtype,), ranks=(3,))
    call.forbids("bias", when="on this chip")
    call.expect_short_rows("input", "weight")
    batch, rows, terms = (call.input.shape[axis] for axis in call.perm_x1)
    *inner, columns = (call.weight.shape[axis] for axis in call.perm_x2)
    call.require(inner == [batch, terms], f"input has batch and k {[batch, terms]}, but weight has {inner}")
    call.expect("scale", packing.PACKED_SCALES, [batch * columns])
    parts = call.parts = 1 if call.batch_split_factor is None else call.batch_split_factor
    call.require(parts > 0 and batch * columns % parts == 0, f"batch_split_factor={parts} must divide the result")
    if call.scale is not None:
        call.require(parts == 1, "batch_split_factor must be 1 with scale")
        return [Out((rows, 1, batch * columns), torch.int8)]
    return [Out((rows, batch, columns) if parts == 1 else (parts, rows, batch * columns // parts), call.input.dtype)]


@operator("npu_transpose_batchmatmul", _plan, limits="The result is `[M, B, N]`; with a packed `scale`, int8")
def transpose_batchmatmul(call: Call) -> Tensor:
    product: Tensor = call.input.permute(call.perm_x1).float() @ call.weight.permute(call.perm_x2).float()
    product = product.transpose(0, 1)
    if call.scale is not None:
        scale, offset = packing.unpack_scale(call.scale)
        product = product.flatten(1)[:, None] * scale
        return packing.saturate(product if offset is None else product + offset, torch.int8)
    if call.parts == 1:
        return product
    return product.reshape(len(product), call.parts, call.results[0].shape[2]).transpose(0, 1)
