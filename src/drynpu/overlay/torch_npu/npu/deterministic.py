from drynpu import missing as _missing
from drynpu.npu.deterministic_span import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
)

__getattr__ = _missing.attribute_hook(__name__)
