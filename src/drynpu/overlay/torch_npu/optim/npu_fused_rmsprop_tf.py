from drynpu.device.ops.optimizers import NpuFusedRMSpropTF
