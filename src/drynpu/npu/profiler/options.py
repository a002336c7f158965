"""What can be asked of the profiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch._C._profiler import ProfilerActivity as TorchActivity

from drynpu.npu.profiler.messages import checked, checked_flag, warn


class ProfilerActivity:
    """torch's own members, so that its profiler still works once a library has copied these over its names."""

    CPU = TorchActivity.CPU
    NPU = TorchActivity.PrivateUse1


class ProfilerLevel:
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics:
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"
    L2Cache = "ACL_AICORE_L2_CACHE"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    AiCoreNone = "ACL_AICORE_NONE"


class ExportType:
    Db = "db"
    Text = "text"


class HostSystem:
    CPU = "cpu"
    MEM = "mem"
    DISK = "disk"
    NETWORK = "network"
    OSRT = "osrt"
    NUMA = "numa"


def _values(choices: type) -> list[Any]:
    return [value for name, value in vars(choices).items() if not name.startswith("_")]


def supported_activities() -> set[TorchActivity]:
    return set(_values(ProfilerActivity))


def supported_profiler_level() -> set[str]:
    return set(_values(ProfilerLevel))


def supported_ai_core_metrics() -> set[str]:
    return set(_values(AiCMetrics))


def supported_export_type() -> set[str]:
    return set(_values(ExportType))


def _checked_names(name: str, value: Any, choices: type | None = None, fallback: tuple[str, ...] = ()) -> list[str]:
    names = value or list(fallback)
    is_valid = isinstance(names, list) and all(
        isinstance(item, str) and (choices is None or item in _values(choices)) for item in names
    )
    return list(dict.fromkeys(checked(name, names, is_valid, list(fallback))))


def checked_export_types(export_type: str | list[str] | None) -> list[str]:
    names = [export_type] if isinstance(export_type, str) else export_type
    return _checked_names("export_type", names, ExportType, (ExportType.Text,))


class _ExperimentalConfig:
    """The members have the vendor's names, which its profiler_info.json holds."""

    def __init__(
        self,
        profiler_level: str = ProfilerLevel.Level0,
        aic_metrics: str = AiCMetrics.PipeUtilization,
        l2_cache: bool = False,
        msprof_tx: bool = False,
        mstx: bool = False,
        data_simplification: bool = True,
        record_op_args: bool = False,
        op_attr: bool = False,
        gc_detect_threshold: float | None = None,
        export_type: str | list[str] = ExportType.Text,
        host_sys: list[str] | None = None,
        mstx_domain_include: list[str] | None = None,
        mstx_domain_exclude: list[str] | None = None,
        sys_io: bool = False,
        sys_interconnection: bool = False,
    ) -> None:
        level = checked("profiler_level", profiler_level, profiler_level in _values(ProfilerLevel), "Level0")
        self._profiler_level = level
        self._aic_metrics = AiCMetrics.AiCoreNone
        if level in (ProfilerLevel.Level1, ProfilerLevel.Level2):
            is_known = aic_metrics in _values(AiCMetrics)
            self._aic_metrics = checked("aic_metrics", aic_metrics, is_known, AiCMetrics.PipeUtilization)
        self._l2_cache = checked_flag("l2_cache", l2_cache)
        self._msprof_tx = checked_flag("msprof_tx", msprof_tx)
        self._mstx = checked_flag("mstx", mstx) or (level == ProfilerLevel.Level_none and not self._msprof_tx)
        self._data_simplification = checked(
            "data_simplification", data_simplification, isinstance(data_simplification, bool | None), True
        )
        self.record_op_args = checked_flag("record_op_args", record_op_args)
        self._export_type = checked_export_types(export_type)
        self._op_attr = checked_flag("op_attr", op_attr) and ExportType.Db in self._export_type
        threshold = gc_detect_threshold
        is_valid = threshold is None or (isinstance(threshold, int | float) and threshold >= 0)
        self._gc_detect_threshold = checked("gc_detect_threshold", threshold, is_valid, None)
        self._host_sys = _checked_names("host_sys", host_sys, HostSystem)
        self._mstx_domain_include = _checked_names("mstx_domain_include", mstx_domain_include)
        self._mstx_domain_exclude = _checked_names("mstx_domain_exclude", mstx_domain_exclude)
        if (self._mstx_domain_include or self._mstx_domain_exclude) and not self.tx_enabled:
            warn("mstx_domain_include and mstx_domain_exclude need mstx=True.")
            self._mstx_domain_include, self._mstx_domain_exclude = [], []
        if self._mstx_domain_include and self._mstx_domain_exclude:
            warn("mstx_domain_exclude is dropped, since mstx_domain_include is set.")
            self._mstx_domain_exclude = []
        self._sys_io = checked_flag("sys_io", sys_io)
        self._sys_interconnection = checked_flag("sys_interconnection", sys_interconnection)

    @property
    def export_type(self) -> list[str]:
        return self._export_type

    @property
    def gc_detect_threshold(self) -> float | None:
        return self._gc_detect_threshold

    @property
    def with_gc(self) -> bool:
        return self._gc_detect_threshold is not None

    @property
    def tx_enabled(self) -> bool:
        return self._msprof_tx or self._mstx


@dataclass
class Request:
    """The arguments of a profile that say what to record."""

    activities: set[TorchActivity]
    config: _ExperimentalConfig
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False

    @classmethod
    def of(cls, activities: Any, config: Any, **flags: bool) -> Request:
        asked, supported = set(activities or ()) or supported_activities(), supported_activities()
        config = _ExperimentalConfig() if config is None else config
        if not isinstance(config, _ExperimentalConfig):
            warn("experimental_config is not a torch_npu.profiler._ExperimentalConfig, and is dropped.")
            config = _ExperimentalConfig()
        flags = {name: checked_flag(name, value) for name, value in flags.items()}
        return cls(checked("activities", asked, asked <= supported, supported), config, **flags)

    @property
    def with_operators(self) -> bool:
        return ProfilerActivity.CPU in self.activities

    @property
    def with_mstx(self) -> bool:
        return ProfilerActivity.NPU in self.activities and self.config.tx_enabled

    def wants_domain(self, domain: str) -> bool:
        include, exclude = self.config._mstx_domain_include, self.config._mstx_domain_exclude
        return domain in include if include else domain not in exclude

    def unmeasured(self) -> list[str]:
        """The options that were chosen, and that only a card or CANN could serve."""
        config = self.config
        chosen = {
            "profiler_level": config._profiler_level in (ProfilerLevel.Level1, ProfilerLevel.Level2),
            "aic_metrics": config._aic_metrics != AiCMetrics.AiCoreNone,
            "l2_cache": config._l2_cache,
            "op_attr": config._op_attr,
            "record_op_args": config.record_op_args,
            "host_sys": config._host_sys,
            "sys_io": config._sys_io,
            "sys_interconnection": config._sys_interconnection,
            "with_flops": self.with_flops,
        }
        return [name for name, value in chosen.items() if value]
