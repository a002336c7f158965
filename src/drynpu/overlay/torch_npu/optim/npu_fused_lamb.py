from drynpu.device.ops.optimizers import NpuFusedLamb
