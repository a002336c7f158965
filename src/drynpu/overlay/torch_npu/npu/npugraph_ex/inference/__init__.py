from drynpu.device import missing as _missing
from drynpu.device.runtime.graph_compiler import cache_compile

__getattr__ = _missing.attribute_hook(__name__)
