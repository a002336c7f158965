from drynpu.device import missing as _missing
from drynpu.device.runtime.amp import autocast, custom_bwd, custom_fwd

__getattr__ = _missing.attribute_hook(__name__)
