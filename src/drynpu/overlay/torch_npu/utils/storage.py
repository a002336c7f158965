from drynpu import missing as _missing
from drynpu.npu.checkpoints import _rebuild_npu_tensor

__getattr__ = _missing.attribute_hook(__name__)
