from drynpu import missing as _missing
from drynpu.npu.backends import current_blas_handle
from drynpu.npu.cann import _is_gte_cann_version
from drynpu.npu.hardware import (
    check_uce_in_memory,
    finalize_dump,
    init_dump,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
    set_dump,
    stress_detect,
)
from drynpu.npu.limits import set_op_timeout_ms
from drynpu.npu.sync_debug import get_sync_debug_mode, set_sync_debug_mode
from drynpu.state.devices import _get_device_index, current_device, device, device_of, set_device, synchronize
from drynpu.state.ipc import ipc_collect
from drynpu.state.properties import (
    clear_npu_overflow_flag,
    get_cann_version,
    get_npu_overflow_flag,
    get_soc_version,
    is_bf16_supported,
    is_support_inf_nan,
    npu_check_overflow,
)
from drynpu.state.streams import StreamContext, current_stream, default_stream, set_stream, stream

__getattr__ = _missing.attribute_hook(__name__)
