from drynpu import missing as _missing
from drynpu.npu.graph_compiler import cache_compile

__getattr__ = _missing.attribute_hook(__name__)
