"""`torch_npu.npu`, which is also `torch.npu`."""

from drynpu.determinism.levels import set_deterministic_level
from drynpu.determinism.scope import _get_deterministic_level
from drynpu.device import missing as _missing
from drynpu.device.runtime import legacy as _legacy
from drynpu.device.runtime.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from drynpu.device.runtime.devices import (
    _get_device_index,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    is_available,
    set_device,
    synchronize,
)
from drynpu.device.runtime.lifecycle import _is_in_bad_fork, _lazy_call, _lazy_init, init, is_initialized
from drynpu.device.runtime.lifecycle import state as _state
from drynpu.device.runtime.memory import (
    caching_allocator_alloc,
    caching_allocator_delete,
    empty_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from drynpu.device.runtime.options import config, conv, is_jit_compile_false, matmul, set_compile_mode
from drynpu.device.runtime.properties import (
    clear_npu_overflow_flag,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_npu_overflow_flag,
    get_soc_version,
    is_bf16_supported,
)
from drynpu.device.runtime.random import (
    _get_generator,
    _get_rng_state_offset,
    _set_rng_state_offset,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from drynpu.device.runtime.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_npu.npu import _backends, amp, autocast_utils, memory, npu_config, npugraph_ex, random, streams, utils

globals().update(_legacy.TENSOR_TYPES, **_legacy.STORAGE_TYPES)


def __getattr__(name: str) -> object:
    if name == "default_generators":
        return _state.default_generators
    if name == "_initialized":  # activation checkpointing keeps the random state only if this is true
        return _state.initialized
    return _missing.attribute_hook(__name__)(name)
