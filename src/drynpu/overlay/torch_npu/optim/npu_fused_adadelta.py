from drynpu.ops.optimizers import NpuFusedAdadelta
