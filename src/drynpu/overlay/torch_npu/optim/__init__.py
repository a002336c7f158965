from drynpu import missing as _missing
from drynpu.ops.optimizer_base import NpuFusedOptimizerBase
from drynpu.ops.optimizers import (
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
