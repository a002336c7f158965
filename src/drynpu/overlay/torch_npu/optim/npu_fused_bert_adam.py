from drynpu.device.ops.optimizers import NpuFusedBertAdam
