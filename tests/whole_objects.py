"""A checkpoint of whole objects. Running this file under release 0.1.0 wrote those in `device/old_checkpoints`."""

import sys

import torch

import torch_npu


def whole_objects():
    weight = torch.nn.Parameter(torch.ones(2, device="npu"))
    optimizer = torch_npu.optim.NpuFusedAdamW([weight], lr=0.5)
    weight.sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer,
        "scaler": torch.npu.amp.GradScaler(init_scale=8, dynamic=False),
        "format": torch_npu.get_npu_format(weight),
        "math": torch.npu.CubeMathType.USE_HF32,
        "activity": torch_npu.profiler.ProfilerActivity.NPU,
        "schedule": torch_npu.profiler.schedule(wait=1, active=2),
        "functions": [torch.npu.synchronize, torch.npu.empty_cache, torch_npu.get_npu_format],
    }


if __name__ == "__main__":
    torch.save(whole_objects(), sys.argv[1])
    torch.save(torch_npu.Format.FRACTAL_NZ, sys.argv[2])
