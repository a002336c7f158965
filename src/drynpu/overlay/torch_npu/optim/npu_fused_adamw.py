from drynpu.device import missing as _missing
from drynpu.device.ops.optimizers import NpuFusedAdamW

__getattr__ = _missing.attribute_hook(__name__)
