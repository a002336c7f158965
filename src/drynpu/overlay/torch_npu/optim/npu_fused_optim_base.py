from drynpu.device.ops.optimizer_base import NpuFusedOptimizerBase
