from drynpu.device.ops.optimizers import NpuFusedAdamP
