from drynpu import missing as _missing
from drynpu.npu.amp import autocast, custom_bwd, custom_fwd

__getattr__ = _missing.attribute_hook(__name__)
