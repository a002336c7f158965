from drynpu import missing as _missing
from drynpu.npu.testing.inputs import (
    check_operators_in_prof,
    create_common_tensor,
    create_dtype_tensor,
    freeze_rng_state,
    get_npu_device,
    is_iterable,
    iter_indices,
    set_npu_device,
    test_2args_broadcast,
)
from drynpu.npu.testing.skips import SkipIfNoLapack, SkipIfNotGteCANNVersion, SupportedDevices

__getattr__ = _missing.attribute_hook(__name__)
