from drynpu.ops.optimizers import NpuFusedAdamP
