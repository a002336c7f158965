from drynpu.ops.optimizers import NpuFusedAdam
