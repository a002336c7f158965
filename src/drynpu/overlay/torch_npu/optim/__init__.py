from drynpu.device import missing as _missing
from drynpu.device.ops.optimizer_base import NpuFusedOptimizerBase
from drynpu.device.ops.optimizers import (
    NpuFusedAdadelta,
    NpuFusedAdam,
    NpuFusedAdamP,
    NpuFusedAdamW,
    NpuFusedBertAdam,
    NpuFusedLamb,
    NpuFusedRMSprop,
    NpuFusedRMSpropTF,
    NpuFusedSGD,
)

__all__ = [name for name in dir() if name.startswith("NpuFused")]
__getattr__ = _missing.attribute_hook(__name__)
