from drynpu.ops.optimizers import NpuFusedSGD
