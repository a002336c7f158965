"""Rank 1 is killed while rank 0 has calls pending. The timeout is torch's default, half an hour."""

import os
import signal

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(torch.ones(2, device="npu"), async_op=True).wait()
