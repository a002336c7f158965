from drynpu import missing as _missing
from drynpu.npu.hardware import finalize_dump, init_dump, set_aoe, set_dump
from drynpu.npu.limits import (
    get_device_limit,
    get_stream_limit,
    reset_stream_limit,
    set_device_limit,
    set_stream_limit,
)
from drynpu.state.options import (
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
)

__getattr__ = _missing.attribute_hook(__name__)
