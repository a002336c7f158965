from drynpu import missing as _missing
from drynpu.npu.hardware import NPUPluggableAllocator, change_current_allocator
from drynpu.npu.memory import (
    _set_allocator_settings,
    caching_allocator_alloc,
    caching_allocator_delete,
    empty_cache,
    empty_virt_addr_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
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
from drynpu.state.pools import MemPool, use_mem_pool
from drynpu.state.snapshots import _dump_snapshot, _record_memory_history, _snapshot, memory_snapshot

__getattr__ = _missing.attribute_hook(__name__)
