from drynpu.device import missing as _missing
from drynpu.device.runtime.backends import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
    preferred_linalg_library,
    sdp_kernel,
)
from drynpu.device.runtime.properties import get_soc_version

__getattr__ = _missing.attribute_hook(__name__)
