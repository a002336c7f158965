"""DDP where every rank's card is its `npu:0`: on machines of their own, or by ASCEND_RT_VISIBLE_DEVICES."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from models import assert_trained_as_one_process, mlp, train


def run(rank, /, **options):
    assert torch.npu.device_count() == 1
    dist.init_process_group("hccl", timeout=timedelta(seconds=90), device_id=torch.device("npu:0"), **options)
    model = mlp().npu()
    train(torch.nn.parallel.DistributedDataParallel(model), rank, 2)
    assert_trained_as_one_process(model.state_dict())
    print(f"rank {rank} trained\n", end="", flush=True)


def spawned(rank, port):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = str(rank)
    torch.npu.init()
    del os.environ["ASCEND_RT_VISIBLE_DEVICES"]  # it has been read
    run(rank, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, (sys.argv[2],), nprocs=2)
    else:
        run(int(os.environ["RANK"]))
