from drynpu.ops.optimizers import NpuFusedRMSpropTF
