"""Functions that need a real card or CANN. They have the vendor's signatures, and refuse by name."""

from __future__ import annotations

from typing import Any, NoReturn

from drynpu.missing import needs_hardware

_DUMPS = "CANN's operator dumps"
_ALLOCATOR = "an allocator that calls the card's driver"
_OBFUSCATION = "the card's trusted execution engine"
_RECOVERY = "the driver's fault recovery"
_FLOAT_STATUS = "the overflow register of chips before the 910B"


def init_dump() -> NoReturn:
    needs_hardware("torch.npu.init_dump", _DUMPS)


def set_dump(cfg_file: str) -> NoReturn:
    needs_hardware("torch.npu.set_dump", _DUMPS)


def finalize_dump() -> NoReturn:
    needs_hardware("torch.npu.finalize_dump", _DUMPS)


def set_aoe(dump_path: str) -> NoReturn:
    needs_hardware("torch.npu.set_aoe", _DUMPS)


def utilization(device: Any = None) -> NoReturn:
    needs_hardware("torch.npu.utilization", "the card's load counters")


def stress_detect(detect_type: str = "aic") -> NoReturn:
    needs_hardware("torch.npu.stress_detect", "the card's self-test")


def stop_device(device_id: int) -> NoReturn:
    needs_hardware("torch.npu.stop_device", _RECOVERY)


def restart_device(
    device_id: int, rebuild_all_resources: bool = False, disable_tensor_unsafe_check: bool = False
) -> NoReturn:
    needs_hardware("torch.npu.restart_device", _RECOVERY)


def check_uce_in_memory(device_id: int) -> NoReturn:
    needs_hardware("torch.npu.check_uce_in_memory", _RECOVERY)


def obfuscation_initialize(
    hidden_size: int,
    tp_rank: int,
    cmd: int,
    *,
    data_type: Any = None,
    model_obf_seed_id: int = 0,
    data_obf_seed_id: int = 0,
    thread_num: int = 4,
    obf_coefficient: float = 1.0,
) -> NoReturn:
    needs_hardware("torch.npu.obfuscation_initialize", _OBFUSCATION)


def obfuscation_calculate(fd: Any, x: Any, param: Any, *, obf_coefficient: float = 1.0) -> NoReturn:
    needs_hardware("torch.npu.obfuscation_calculate", _OBFUSCATION)


def obfuscation_finalize(fd_to_close: Any) -> NoReturn:
    needs_hardware("torch.npu.obfuscation_finalize", _OBFUSCATION)


def get_npu_overflow_flag() -> NoReturn:
    needs_hardware("GradScaler.get_npu_overflow_flag", _FLOAT_STATUS)


def clear_npu_overflow_flag() -> NoReturn:
    needs_hardware("GradScaler.clear_npu_overflow_flag", _FLOAT_STATUS)


class NPUPluggableAllocator:
    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        needs_hardware("torch.npu.NPUPluggableAllocator", _ALLOCATOR)


def change_current_allocator(allocator: NPUPluggableAllocator) -> NoReturn:
    needs_hardware("torch.npu.change_current_allocator", _ALLOCATOR)
