from drynpu.device import missing as _missing
from drynpu.device.profiler.folders import analyse, tensorboard_trace_handler
from drynpu.device.profiler.options import ProfilerActivity, supported_activities
from drynpu.device.profiler.profile import _KinetoProfile, profile
from drynpu.device.profiler.schedule import ProfilerAction

__getattr__ = _missing.attribute_hook(__name__)
