from drynpu import missing as _missing
from drynpu.npu.profiler.options import ProfilerActivity, supported_activities

__getattr__ = _missing.attribute_hook(__name__)
