"""The card's storage formats, by name."""

from enum import IntEnum

import torch
from torch import Tensor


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


def get_npu_format(tensor: Tensor) -> Format:
    return Format(torch.ops.npu.get_npu_format(tensor))


# What torch.compiler.assume_constant_result does, without importing dynamo. A graph cannot hold an int result.
get_npu_format._dynamo_marked_constant = True  # type: ignore[attr-defined]
