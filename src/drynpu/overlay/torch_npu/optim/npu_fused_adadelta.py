from drynpu.device.ops.optimizers import NpuFusedAdadelta
