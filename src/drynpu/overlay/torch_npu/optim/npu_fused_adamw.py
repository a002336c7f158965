from drynpu.device.ops.optimizers import NpuFusedAdamW
