"""Trains in each of the ways that are named, as a rank of torchrun's. The last rank prints its peaks, as JSON."""

import gc
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 256


def blocks():
    return nn.Sequential(
        *(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4096), nn.GELU(), nn.Linear(4096, WIDTH))
            for _ in range(3)
        )
    )


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(3):
        model(torch.randn(64, WIDTH, device="npu")).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    train(nn.parallel.DistributedDataParallel(blocks().npu()))


def fsdp():
    train(FullyShardedDataParallel(blocks(), device_id=torch.npu.current_device()))


def fsdp2():
    model = blocks()
    for module in [*model, model]:
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model)


def tensor_parallel():
    model, mesh = blocks().npu(), init_device_mesh("npu", (dist.get_world_size(),))
    for block in model:
        parallelize_module(block, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    train(model)


def zero(stage):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 64,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**20, "stage3_prefetch_bucket_size": 2**20}
        if stage == 3
        else {"stage": stage, "reduce_bucket_size": 2**20},
    }
    model = blocks()
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for _ in range(3):
        engine.backward(engine(torch.randn(64, WIDTH, device="npu", dtype=torch.bfloat16)).float().square().mean())
        engine.step()


def zero2():
    zero(2)


def zero3():
    zero(3)


def collectives():
    """For one rank alone, which is to get what it would if all did as it does."""
    rank, size = dist.get_rank(), dist.get_world_size()
    counts = torch.arange(size, device="npu")
    dist.all_to_all_single(received := torch.empty_like(counts), counts)
    assert received.tolist() == [rank] * size
    dist.reduce_scatter_tensor(share := counts.new_empty(1), counts)
    dist.all_gather_into_tensor(received, share)
    assert received.tolist() == [rank * size] * size
    on_host, objects = torch.ones(2, dtype=torch.float64), [None] * size
    dist.all_reduce(on_host, group=(gloo := dist.new_group(backend="gloo")))
    dist.all_gather_object(objects, {"rank": rank}, group=gloo)
    dist.monitored_barrier(gloo)
    dist.broadcast_object_list(kept := ["own"], src=0)
    assert on_host.tolist() == [size] * 2 and objects == [{"rank": rank}] * size and kept == ["own"]
    dist.recv(counts, 0)
    try:
        dist.all_gather_into_tensor(torch.empty(size + 1, device="npu"), torch.empty(1, device="npu"))
    except (RuntimeError, ValueError, TypeError) as error:
        assert "hccl-gather-size" in str(error)
    else:
        raise AssertionError("a wrong size was taken")


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    peaks = {}
    for name in sys.argv[1:]:
        gc.collect()
        torch.npu.reset_peak_memory_stats()
        globals()[name]()
        peaks[name] = torch.npu.max_memory_allocated()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(json.dumps(peaks))
    dist.destroy_process_group()
