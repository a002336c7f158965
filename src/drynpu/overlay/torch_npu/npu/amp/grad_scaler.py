from drynpu import missing as _missing
from drynpu.npu.amp import GradScaler

__getattr__ = _missing.attribute_hook(__name__)
