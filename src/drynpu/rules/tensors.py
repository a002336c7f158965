"""Making, converting and copying tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu import enforce
from drynpu.ascend.dtypes import CARD_NAMES
from drynpu.rules.predicates import predicate
from drynpu.state import options

enforce.SWITCHES["complex-jit"] = lambda: not options.is_jit_compile_false()


@predicate(
    "float64-downcast",
    "to.dtype",
    argument="dtype",
    traits="float64",
    evidence="Ascend/pytorch, ToKernelNpu.cpp",
    example=lambda x: x.double(),
)
def conversion_to_float64(self: Tensor, **_: object) -> str | None:
    return None if self.dtype == torch.float64 else "float32"


@predicate(
    "channels-last",
    "_to_copy",
    argument="memory_format",
    traits="channels_last",
    evidence="Ascend/pytorch, ToKernelNpu.cpp",
    example=lambda x: x.to(memory_format=torch.channels_last),
)
def conversion_to_channels_last(**_: object) -> dict[str, str]:
    return {"operator": "to", "detail": "Only contiguous_format or preserve_format is supported."}


@predicate(
    "channels-last",
    "contiguous",
    argument="memory_format",
    traits="channels_last",
    evidence="Ascend/pytorch, TensorProperties.cpp",
    example=lambda x: x.contiguous(memory_format=torch.channels_last),
)
def made_channels_last(self: Tensor, memory_format: torch.memory_format) -> str | None:
    is_so = self.is_contiguous(memory_format=memory_format)
    return None if is_so else "NPU contiguous supports only the contiguous memory format."


@predicate(
    "channels-last",
    "empty.memory_format",
    argument="memory_format",
    traits="channels_last",
    evidence="Ascend/pytorch, TensorFactories.cpp",
    example=lambda x: torch.empty(x.shape, device=x.device, memory_format=torch.channels_last),
)
def new_channels_last(**_: object) -> str:
    return "Only c10::MemoryFormat::Contiguous is supported for a new npu tensor."


@predicate(
    "complex-jit",
    "empty.memory_format",
    argument="dtype",
    traits="complex32 complex64 complex128",
    evidence="Ascend/pytorch, TensorFactories.cpp",
    example=lambda x: torch.empty(2, dtype=torch.complex64, device=x.device),
)
def new_complex(dtype: torch.dtype, **_: object) -> str:
    return str(dtype)


@predicate(
    "copy-rank",
    "copy_",
    max_rank=8,
    evidence="sgl-project/sglang 14159",
    example=lambda x: x.view(2, 2, 2, 2, 2, 2, 2, 1, 1).transpose(0, 1).contiguous(),
)
def copy_of_many_dimensions(self: Tensor, src: Tensor, **_: object) -> dict[str, int] | None:
    """A contiguous copy between the host and a card is a plain transfer. Any other takes a kernel."""
    on_card = [tensor for tensor in (self, src) if isinstance(tensor, Tensor) and tensor.device.type == "npu"]
    return {"rank": self.dim()} if len(on_card) == 2 or not on_card[0].is_contiguous() else None


@predicate(
    "float8-cast",
    "copy_",
    traits=" ".join(name for name in CARD_NAMES if name.startswith("float8")),
    evidence="Ascend/pytorch 90",
    example=lambda x: x.to(torch.float8_e4m3fn),
)
def float8_conversion(self: Tensor, src: Tensor, **_: object) -> str | None:
    converts = isinstance(src, Tensor) and self.device.type == src.device.type and self.dtype != src.dtype
    return "on the device" if converts else None


@predicate(
    "sparse-kernel",
    "addmm addmm.out addmm_ bmm bmm.out mm mm.out mv hspmm hspmm.out _sparse_sparse_matmul",
    traits="sparse",
    evidence="Ascend/pytorch, VariableFallbackKernel.cpp",
    example=lambda x: x[0, 0].to_sparse() @ x[0, 0],
)
def sparse_product(**_: object) -> str:
    return "sparse"
