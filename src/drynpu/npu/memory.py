"""The caching allocator's statistics and controls."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from drynpu import core
from drynpu.state import allocator_config, streams
from drynpu.state.devices import DeviceLike, _get_device_index, checked_index, device_count
from drynpu.state.lifecycle import _lazy_call, _lazy_init, is_initialized

_POOLS = ("all", "small_pool", "large_pool")

_raw_allocations: dict[int, torch.UntypedStorage] = {}


def _card(device: DeviceLike) -> int:
    return _get_device_index(device, optional=True)


def nested(stats: dict[str, int]) -> dict[str, Any]:
    """From names such as `allocated_bytes.all.peak`."""
    tree: dict[str, Any] = {}
    for name, value in stats.items():
        *branches, leaf = name.split(".")
        reduce(lambda level, branch: level.setdefault(branch, {}), branches, tree)[leaf] = value
    return tree


def _stats(device: DeviceLike) -> dict[str, int]:
    # The last counts an allocator option that is not modelled.
    return {**core.native.memory_stats(_card(device)), "num_oom_rejections": 0} if is_initialized() else {}


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    return nested(_stats(device))


def memory_stats(device: DeviceLike = None) -> OrderedDict[str, int]:
    return OrderedDict(sorted(_stats(device).items()))


def _total(device: DeviceLike, name: str, field: str) -> int:
    return _stats(device).get(f"{name}.all.{field}", 0)


def memory_allocated(device: DeviceLike = None) -> int:
    return _total(device, "allocated_bytes", "current")


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _total(device, "allocated_bytes", "peak")


def memory_reserved(device: DeviceLike = None) -> int:
    return _total(device, "reserved_bytes", "current")


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _total(device, "reserved_bytes", "peak")


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    card = checked_index(device)
    _lazy_init()
    return core.settings().memory - memory_reserved(card), core.settings().memory


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    core.native.reset_peaks(_card(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    core.native.reset_totals(_card(device))


def empty_cache() -> None:
    if is_initialized():
        core.native.empty_cache()


def empty_virt_addr_cache() -> None:
    if is_initialized() and not allocator_config.state.expandable:
        raise RuntimeError("Unsupported config for empty_virt_addr_cache: it needs expandable_segments:True.")
    empty_cache()


def _set_allocator_settings(settings: str) -> None:
    """Takes some of what `PYTORCH_NPU_ALLOC_CONF` does. Blocks that exist keep their kind."""
    options = allocator_config.parse(settings, allocator_config.WHILE_RUNNING)
    _lazy_call(lambda: allocator_config.apply(options, range(device_count())))


def get_allocator_backend() -> str:
    return "native"


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    _lazy_init()
    return allocator_config.fractions.get(checked_index(device), 1.0)


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    _lazy_init()
    if not isinstance(fraction, float):
        raise TypeError(f"Invalid type for fraction argument: a float is needed, not {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction} is not between 0 and 1")
    allocator_config.set_fraction(_card(device), fraction)


def _npu_attach_out_of_memory_observer(observer: Callable[[int, int, int, int], object]) -> None:
    """It is called before the error is raised, with the card, and the bytes asked for, allowed and free."""
    _lazy_init()

    def tell(card: int, wanted: int) -> None:
        free, total = mem_get_info(card)
        observer(card, wanted, int(total * get_per_process_memory_fraction(card)), free)

    allocator_config.out_of_memory_observers.append(tell)


def caching_allocator_alloc(size: int, device: DeviceLike = None, stream: streams.Stream | int | None = None) -> int:
    if not isinstance(stream, streams.Stream | int | None):
        raise TypeError(f"Invalid type for stream argument: a Stream or its handle is needed, not {type(stream)}")
    card = _card(device)
    with streams.stream(streams.from_handle(stream) if isinstance(stream, int) else stream):
        storage = torch.empty(size, dtype=torch.uint8, device=f"npu:{card}").untyped_storage()
    if size:
        _raw_allocations[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr and _raw_allocations.pop(mem_ptr, None) is None:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x}")


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    _lazy_init()
    stats = memory_stats_as_nested_dict(device)
    rows = {
        "allocated_bytes": "Allocated memory",
        "active_bytes": "Active memory",
        "reserved_bytes": "NPU reserved memory",
        "inactive_split_bytes": "Non-releasable memory",
        "allocation": "Allocations",
        "active": "Active allocs",
        "segment": "NPU reserved segments",
        "inactive_split": "Non-releasable allocs",
    }

    def line(title: str, cells: list[str]) -> str:
        return f"| {title:22} | " + " | ".join(f"{cell:>12}" for cell in cells) + " |"

    lines = [
        f"PyTorch NPU memory summary, device ID {_card(device)}",
        f"NPU OOMs: {stats['num_ooms']}, npuMalloc retries: {stats['num_alloc_retries']}",
        line("Metric", ["Cur Usage", "Peak Usage", "Tot Alloc", "Tot Freed"]),
    ]
    for name, title in rows.items():
        for pool in ("all",) if abbreviated else _POOLS:
            values = stats[name][pool].values()
            cells = [f"{value / 1024:.0f} KB" if name.endswith("bytes") else str(value) for value in values]
            lines.append(line(title if pool == "all" else f"  from {pool.replace('_', ' ')}", cells))
    return "\n".join(lines) + "\n"


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"torch_npu.npu.{old} is deprecated: it calls {new}.", DeprecationWarning, stacklevel=3)


def reset_max_memory_allocated(device: DeviceLike = None) -> None:
    _deprecated("reset_max_memory_allocated", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def reset_max_memory_cached(device: DeviceLike = None) -> None:
    _deprecated("reset_max_memory_cached", "reset_peak_memory_stats")
    reset_peak_memory_stats(device)


def memory_cached(device: DeviceLike = None) -> int:
    _deprecated("memory_cached", "memory_reserved")
    return memory_reserved(device)


def max_memory_cached(device: DeviceLike = None) -> int:
    _deprecated("max_memory_cached", "max_memory_reserved")
    return max_memory_reserved(device)
