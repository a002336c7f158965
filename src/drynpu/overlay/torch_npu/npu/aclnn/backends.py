from drynpu import missing as _missing
from drynpu.npu.backends import version

__getattr__ = _missing.attribute_hook(__name__)
