from drynpu.device.ops.optimizers import NpuFusedSGD
