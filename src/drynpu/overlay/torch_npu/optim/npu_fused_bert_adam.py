from drynpu.ops.optimizers import NpuFusedBertAdam
