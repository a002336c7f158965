"""`torch_npu.npu`, which is also `torch.npu`."""

from drynpu import missing as _missing
from drynpu.determinism.levels import set_deterministic_level
from drynpu.determinism.scope import _get_deterministic_level
from drynpu.graphs.callables import make_graphed_callables
from drynpu.graphs.graph import NPUGraph, graph, graph_pool_handle, is_current_stream_capturing
from drynpu.graphs.tasks import (
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    super_kernel_scope_begin,
    super_kernel_scope_end,
)
from drynpu.npu import legacy as _legacy
from drynpu.npu.amp import (
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from drynpu.npu.backends import (
    current_blas_handle,
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
    preferred_linalg_library,
    sdp_kernel,
)
from drynpu.npu.deterministic_span import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
)
from drynpu.npu.hardware import (
    NPUPluggableAllocator,
    change_current_allocator,
    check_uce_in_memory,
    finalize_dump,
    init_dump,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
    restart_device,
    set_aoe,
    set_dump,
    stop_device,
    stress_detect,
    utilization,
)
from drynpu.npu.limits import (
    get_device_limit,
    get_stream_limit,
    reset_stream_limit,
    set_device_limit,
    set_op_timeout_ms,
    set_stream_limit,
)
from drynpu.npu.memory import (
    caching_allocator_alloc,
    caching_allocator_delete,
    empty_cache,
    empty_virt_addr_cache,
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
from drynpu.npu.pinned import (
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    reset_accumulated_host_memory_stats,
    reset_peak_host_memory_stats,
)
from drynpu.npu.raw_runtime import npurt
from drynpu.npu.sync_debug import get_sync_debug_mode, set_sync_debug_mode
from drynpu.state.devices import (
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
from drynpu.state.ipc import ipc_collect
from drynpu.state.lifecycle import _is_in_bad_fork, _lazy_call, _lazy_init, init, is_initialized
from drynpu.state.lifecycle import state as _state
from drynpu.state.options import (
    CubeMathType,
    are_compatible_impl_enabled,
    config,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
    use_compatible_impl,
)
from drynpu.state.pools import MemPool, use_mem_pool
from drynpu.state.properties import (
    clear_npu_overflow_flag,
    get_amp_supported_dtype,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_npu_overflow_flag,
    get_soc_version,
    is_bf16_supported,
)
from drynpu.state.random import (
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
from drynpu.state.snapshots import memory_snapshot
from drynpu.state.streams import (
    Event,
    ExternalEvent,
    ExternalStream,
    Stream,
    StreamContext,
    SyncLaunchStream,
    _launch_host_func,
    _sleep,
    _subscribe_report,
    _unsubscribe_report,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_npu.npu import _backends, amp, autocast_utils, memory, npu_config, npugraph_ex, random, streams, utils
from torch_npu.npu.mstx import mstx

globals().update(_legacy.TENSOR_TYPES, **_legacy.STORAGE_TYPES)


_missing.adopt(__name__)


def __getattr__(name: str) -> object:
    if name == "default_generators":
        return _state.default_generators
    if name == "_initialized":  # activation checkpointing keeps the random state only if this is true
        return _state.initialized
    return _missing.attribute_hook(__name__)(name)
