from drynpu import missing as _missing
from drynpu.npu.profiler.schedule import ProfilerAction, Schedule

__getattr__ = _missing.attribute_hook(__name__)
