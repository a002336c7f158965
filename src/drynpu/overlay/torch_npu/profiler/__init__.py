"""`torch_npu.profiler`."""

from drynpu import missing as _missing
from drynpu.npu.profiler.folders import tensorboard_trace_handler
from drynpu.npu.profiler.options import (
    AiCMetrics,
    ExportType,
    HostSystem,
    ProfilerActivity,
    ProfilerLevel,
    _ExperimentalConfig,
    supported_activities,
    supported_ai_core_metrics,
    supported_export_type,
    supported_profiler_level,
)
from drynpu.npu.profiler.profile import _KinetoProfile, profile
from drynpu.npu.profiler.schedule import ProfilerAction
from torch_npu.profiler.scheduler import Schedule as schedule

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "supported_activities",
    "supported_ai_core_metrics",
    "supported_export_type",
    "supported_profiler_level",
    "tensorboard_trace_handler",
]
__getattr__ = _missing.attribute_hook(__name__)
