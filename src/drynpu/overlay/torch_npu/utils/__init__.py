from drynpu.device import missing as _missing
from torch_npu.utils import storage

__getattr__ = _missing.attribute_hook(__name__)
