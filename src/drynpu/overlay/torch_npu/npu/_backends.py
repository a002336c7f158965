from drynpu import missing as _missing
from drynpu.npu.backends import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
    preferred_linalg_library,
    sdp_kernel,
)
from drynpu.state.properties import get_soc_version

__getattr__ = _missing.attribute_hook(__name__)
