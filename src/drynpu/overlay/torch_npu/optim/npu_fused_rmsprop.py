from drynpu.device.ops.optimizers import NpuFusedRMSprop
