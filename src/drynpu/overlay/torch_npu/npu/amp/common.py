from drynpu import missing as _missing
from drynpu.npu.amp import amp_definitely_not_available

__getattr__ = _missing.attribute_hook(__name__)
