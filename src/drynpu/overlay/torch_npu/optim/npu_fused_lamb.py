from drynpu.ops.optimizers import NpuFusedLamb
