"""What hccl on npu costs over gloo on cpu, on two ranks over loopback. Exits with 1 if a limit is missed."""

import argparse
import os
import sys
import tempfile

import drynpu

drynpu.activate(devices=2)

import jobs  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from timing import ratios  # noqa: E402

RANKS = 2


def ddp_step(hidden, length, device, group):
    model = torch.nn.parallel.DistributedDataParallel(jobs.llama(hidden, device), process_group=group)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=1e-5), jobs.tokens(length, device)

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def all_reduce(size, repeats, device, group):
    tensor = torch.zeros(size // 4, device=device)
    return lambda: [dist.all_reduce(tensor, group=group) for _ in range(repeats)]


JOBS = {  # the job, its arguments, and the most that npu time over cpu time may be
    "DDP step, hidden 256": (ddp_step, (256, 128), 1.15),
    "DDP step, hidden 64": (ddp_step, (64, 32), None),
    "all_reduce, 64 MiB": (all_reduce, (64 * 2**20, 1), 1.15),
    "100 all_reduces, 4 bytes": (all_reduce, (4, 100), None),
}


def measure(rank, folder, rounds, missed):
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups = {"cpu": dist.new_group(backend="gloo"), "npu": dist.group.WORLD}
    if rank == 0:
        print(f"torch {torch.__version__}, {RANKS} ranks of 1 thread")
        print(f"{'hccl over gloo':26}{'ratio':>8}{'limit':>8}{'gloo, ms':>10}")
    for name, (job, arguments, limit) in JOBS.items():
        (ratio,), seconds = ratios([job(*arguments, device, group) for device, group in groups.items()], rounds)
        if rank == 0:
            is_over = limit is not None and ratio > limit
            missed.value |= is_over
            print(f"{name:26}{ratio:8.2f}{limit or '':>8}{seconds * 1000:10.1f}{'  MISSED' * is_over}", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    missed = torch.multiprocessing.get_context("spawn").Value("b", 0)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (folder, parser.parse_args().rounds, missed), nprocs=RANKS)
    sys.exit(missed.value)


if __name__ == "__main__":
    main()
