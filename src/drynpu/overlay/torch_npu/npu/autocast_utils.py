from drynpu.device import missing as _missing
from drynpu.device.runtime.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)

__getattr__ = _missing.attribute_hook(__name__)
