from drynpu.device.ops.optimizers import NpuFusedAdam
