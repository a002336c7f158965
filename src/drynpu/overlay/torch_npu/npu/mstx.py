from drynpu import missing as _missing
from drynpu.npu.profiler.mstx import annotate, mstx

__getattr__ = _missing.attribute_hook(__name__)
