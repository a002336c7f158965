"""The card's storage formats, by name."""

from enum import IntEnum

import torch
from torch import Tensor, nn

from drynpu.state import options
from drynpu.state.formats import internal_format_of


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


def is_tiled(tensor: Tensor) -> bool:
    return internal_format_of(tensor).startswith("FRACTAL_NZ")


def _weights_to_cast(module: nn.Module) -> tuple[Format, list[Tensor | None]]:
    if not options.get_mm_bmm_format_nd():
        if isinstance(module, nn.Linear):
            return Format.FRACTAL_NZ, [module.weight]
        if isinstance(module, nn.MultiheadAttention):
            return Format.FRACTAL_NZ, [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    if not options.is_jit_compile_false():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            return Format.NC1HWC0, [module.weight, module.bias, module.running_mean, module.running_var]
        if isinstance(module, nn.Conv2d) and module.groups == 1:
            return Format.FRACTAL_Z, [module.weight]
        if isinstance(module, nn.Conv3d):
            return Format.FRACTAL_Z_3D, [module.weight]
    return Format.ND, []


def cast_weight(self: nn.Module, device: object) -> None:
    """Moves the weights that the card's switches keep in an internal format. By default there is none."""
    for module in self.modules() if "npu" in str(device) else ():
        wanted, weights = _weights_to_cast(module)
        for weight in weights:
            if weight is not None and not nn.parameter.is_lazy(weight):
                weight.data = torch.ops.npu.npu_format_cast(weight.data.to(device), wanted.value)  # type: ignore[call-overload]


def get_npu_format(tensor: Tensor) -> Format:
    return Format(torch.ops.npu.get_npu_format(tensor))


# What torch.compiler.assume_constant_result does, without importing dynamo. A graph cannot hold an int result.
get_npu_format._dynamo_marked_constant = True  # type: ignore[attr-defined]
