"""Tensors that are moved into one flat buffer, so that one kernel can work on them all."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from drynpu import enforce


def _fail(problem: str) -> None:
    enforce.fail("fused-arguments", operator="npu_combine_tensors", detail=problem, failure="")


def npu_combine_tensors(list_of_tensor: Sequence[Tensor], require_copy_value: bool = True) -> Tensor | None:
    """Each tensor becomes a part of the result. Views of it that were taken before do not follow."""
    for tensor in list_of_tensor:
        if tensor is None:
            _fail("Tensors to combine must not have `None`.")
        if tensor.dtype != list_of_tensor[0].dtype:
            _fail("Tensors to combine must have the same dtype.")
        if tensor.device.type != "npu":
            _fail(f"Tensors to combine must be on NPU, got {tensor.device.type}.")
        if not tensor.is_contiguous():
            _fail("Tensors to combine must be contiguous.")
    sizes = [tensor.numel() for tensor in list_of_tensor]
    if not sum(sizes):
        return None
    combined = list_of_tensor[0].new_zeros(sum(sizes))
    for tensor, part in zip(list_of_tensor, combined.split(sizes), strict=True):
        part = part.view(tensor.shape)
        tensor.data = part.copy_(tensor.detach()) if require_copy_value else part
    return combined


def get_part_combined_tensor(combined_tensor: Tensor | None, index: int, size: int) -> Tensor | None:
    if combined_tensor is None or size == 0:
        return None
    if index + size > combined_tensor.numel():
        _fail(f"(index + size) ({index + size}) > the size of combined_tensor ({combined_tensor.numel()})")
    return combined_tensor[index : index + size]


def is_combined_tensor_valid(combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]) -> bool:
    if combined_tensor is None:
        return not list_of_tensor
    inside = range(combined_tensor.data_ptr(), combined_tensor.data_ptr() + combined_tensor.nbytes)
    return all(each is not None and each.data_ptr() in inside and each.is_contiguous() for each in list_of_tensor)
