from drynpu.ops.optimizers import NpuFusedAdamW
