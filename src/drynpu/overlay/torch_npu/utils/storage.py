from drynpu.device import missing as _missing
from drynpu.device.checkpoints import _rebuild_npu_tensor

__getattr__ = _missing.attribute_hook(__name__)
