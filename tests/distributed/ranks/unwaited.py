"""Two forked ranks whose calls fail while nothing waits for them. The comments name what each line is found for."""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def main(rank):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", init_method=f"file://{os.environ['TEST_FOLDER']}/store", rank=rank, world_size=2)
    groups, tensor = [dist.new_group() for _ in range(2)], torch.ones(2 + rank, device="npu")
    dist.all_reduce(tensor, group=groups[0], async_op=True)  # hccl-mismatch
    dist.destroy_process_group(groups[0])
    dist.isend(tensor, 1 - rank, groups[1])  # hccl-unmatched or hccl-lost-rank
    dist.destroy_process_group(groups[1])
    if rank == 0:
        dist.isend(tensor, 1)  # hccl-lost-rank


if __name__ == "__main__":
    mp.start_processes(main, nprocs=2, start_method="fork")
