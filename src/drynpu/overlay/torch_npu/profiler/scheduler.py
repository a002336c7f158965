from drynpu.device import missing as _missing
from drynpu.device.profiler.schedule import ProfilerAction, Schedule

__getattr__ = _missing.attribute_hook(__name__)
