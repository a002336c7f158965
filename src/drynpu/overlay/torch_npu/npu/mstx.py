from drynpu.device import missing as _missing
from drynpu.device.profiler.mstx import annotate, mstx

__getattr__ = _missing.attribute_hook(__name__)
