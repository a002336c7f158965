from drynpu import missing as _missing
from drynpu.npu.profiler.options import (
    AiCMetrics,
    ExportType,
    HostSystem,
    ProfilerLevel,
    _ExperimentalConfig,
    supported_ai_core_metrics,
    supported_export_type,
    supported_profiler_level,
)

__getattr__ = _missing.attribute_hook(__name__)
