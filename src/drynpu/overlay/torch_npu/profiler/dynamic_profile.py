from drynpu import missing as _missing
from drynpu.npu.profiler.dynamic import init, set_state, start, step

__getattr__ = _missing.attribute_hook(__name__)
