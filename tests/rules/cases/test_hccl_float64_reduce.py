# https://github.com/Ascend/pytorch/blob/master/torch_npu/csrc/distributed/ProcessGroupHCCL.cpp
# The dtype check does not depend on the number of ranks.
import pytest
import torch
import torch.distributed as dist

import torch_npu  # noqa: F401


def test_all_reduce_refuses_float64(tmp_path):
    torch.npu.set_device(0)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("hccl", store=store, rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(2).to("npu"))
        metric = torch.ones(2, dtype=torch.float64).to("npu")
        with pytest.raises(RuntimeError, match="Unsupported data type"):
            dist.all_reduce(metric)
    finally:
        dist.destroy_process_group()
