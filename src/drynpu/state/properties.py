"""What a card says about itself."""

from __future__ import annotations

import math
import re
import uuid
import warnings
from dataclasses import dataclass
from functools import cache

import torch

from drynpu import core, enforce
from drynpu.state.devices import DeviceLike, checked_index
from drynpu.state.lifecycle import _lazy_init, physical_id

_CAPABILITY = "TORCH_NPU_DEVICE_CAPABILITY"


@dataclass(frozen=True, repr=False)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int
    uuid: uuid.UUID

    # CUDA's fields exist, with no value.
    major = minor = warp_size = gcnArchName = is_integrated = is_multi_gpu_board = None
    max_threads_per_multi_processor = regs_per_multiprocessor = None

    def __repr__(self) -> str:
        return (
            f"_NPUDeviceProperties(name={self.name!r}, total_memory={self.total_memory >> 20}MB, "
            f"cube_core_num={self.cube_core_num}, vector_core_num={self.vector_core_num}, uuid={self.uuid}, "
            f"L2_cache_size={self.L2_cache_size >> 20}MB)"
        )


def get_device_name(device_name: DeviceLike = None) -> str:
    checked_index(device_name)
    return core.settings().chip.name


def get_device_properties(device_name: DeviceLike = None) -> _NPUDeviceProperties:
    index = checked_index(device_name)
    _lazy_init()
    chip = core.settings().chip
    return _NPUDeviceProperties(
        name=chip.name,
        total_memory=core.settings().memory,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        multi_processor_count=chip.vector_cores,
        L2_cache_size=chip.l2_cache_mib * 2**20,
        uuid=uuid.uuid5(uuid.NAMESPACE_OID, f"drynpu {physical_id(index)}"),
    )


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    """None, unless the environment gives a CUDA capability to pose as."""
    text = core.variable(_CAPABILITY)
    if not text:
        warnings.warn(f"An NPU has no device capability. Set {_CAPABILITY} to have one returned.", stacklevel=2)
        return None
    if not re.fullmatch(r"\d+\.\d+", text):
        warnings.warn(f"can't parse {_CAPABILITY}: {text!r} is not of the form 'major.minor'.", stacklevel=2)
        return None
    return _posed_capability(text)


@cache
def _posed_capability(text: str) -> tuple[int, int]:
    warnings.warn(f"The device capability comes from {_CAPABILITY}, only for compatibility.", stacklevel=3)
    major, minor = text.split(".")
    return int(major), int(minor)


def get_soc_version() -> int:
    _lazy_init()
    return core.settings().chip.soc_version


def get_cann_version(module: str = "CANN") -> str:
    """As on the card, a component that is not installed gives an empty string."""
    return core.profile().facts.cann_version if module == "CANN" else ""


def is_bf16_supported(including_emulation: bool = False) -> bool:
    _lazy_init()
    return True


def is_support_inf_nan() -> bool:
    _lazy_init()
    return True


def get_npu_overflow_flag() -> bool:
    _lazy_init()
    enforce.fail("overflow-flag")


def clear_npu_overflow_flag() -> None:
    _lazy_init()
    warnings.warn("clear_npu_overflow_flag does nothing when soc_version >= Ascend910B1.", stacklevel=2)


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    _lazy_init()
    if not isinstance(grad, float | torch.Tensor):
        raise RuntimeError(f"Unsupported type: npu_check_overflow takes a float or a tensor, not {type(grad)}")
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum().item())


def get_amp_supported_dtype() -> list[torch.dtype]:
    _lazy_init()
    return [torch.float16, torch.bfloat16, torch.float32]
