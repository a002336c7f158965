from drynpu.device import missing as _missing
from drynpu.device.runtime.cann import _is_gte_cann_version
from drynpu.device.runtime.devices import _get_device_index, current_device, device, device_of, set_device, synchronize
from drynpu.device.runtime.properties import (
    clear_npu_overflow_flag,
    get_cann_version,
    get_npu_overflow_flag,
    get_soc_version,
    is_bf16_supported,
    is_support_inf_nan,
    npu_check_overflow,
)
from drynpu.device.runtime.streams import StreamContext, current_stream, default_stream, set_stream, stream

__getattr__ = _missing.attribute_hook(__name__)
