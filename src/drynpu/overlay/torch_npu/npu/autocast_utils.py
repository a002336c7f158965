from drynpu import missing as _missing
from drynpu.npu.amp import (
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from drynpu.state.properties import get_amp_supported_dtype

__getattr__ = _missing.attribute_hook(__name__)
