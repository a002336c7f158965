from drynpu import missing as _missing
from drynpu.npu.profiler.folders import analyse, tensorboard_trace_handler
from drynpu.npu.profiler.options import ProfilerActivity, supported_activities
from drynpu.npu.profiler.profile import _KinetoProfile, profile
from drynpu.npu.profiler.schedule import ProfilerAction

__getattr__ = _missing.attribute_hook(__name__)
