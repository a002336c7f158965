from drynpu.ops.optimizers import NpuFusedRMSprop
