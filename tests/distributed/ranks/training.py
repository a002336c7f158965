"""Each kind of parallel training on two ranks equals one process on the whole batch."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from harness import FOLDER, RANK, SIZE, main, same
from models import assert_trained_as_one_process, convnet, mlp, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, randn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def check_hccl_is_the_default():
    assert dist.get_backend_config() == "npu:hccl" and dist.is_hccl_available()


def check_ddp():
    variants = [{}, {"device_ids": [RANK]}, {"find_unused_parameters": True}, {"static_graph": True}]
    for options in [*variants, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}]:
        model = mlp().npu()
        model[0].weight.data.add_(RANK)  # DDP starts from rank 0's weights
        train(DistributedDataParallel(model, **options), RANK, SIZE)
        assert_trained_as_one_process(model.state_dict())


def check_ddp_hooks():
    model = DistributedDataParallel(mlp().npu())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_trained_as_one_process(train(model, RANK, SIZE).module.state_dict(), tolerance=2e-3)
    # This one makes further calls inside its futures' callbacks. It is lossy, but the ranks have to stay equal.
    model = DistributedDataParallel(mlp().npu(), bucket_cap_mb=1e-4)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    weight = train(model, RANK, SIZE).module[0].weight
    dist.broadcast(first := weight.detach().clone(), 0)
    same(weight, first.cpu())


def check_ddp_meets_the_refusals():
    with pytest.raises(RuntimeError, match="Unsupported data type at::kDouble"):
        model = DistributedDataParallel(nn.Embedding(2, 2).double().npu())  # no matrix product takes float64
        model(torch.tensor([1]).npu()).sum().backward()


def check_zero_redundancy_optimizer():
    model = DistributedDataParallel(mlp().npu())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    assert_trained_as_one_process(train(model, RANK, SIZE, optimizer=optimizer).module.state_dict())


def check_sync_batch_norm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(convnet()).npu()
    train(DistributedDataParallel(model), RANK, SIZE)
    assert_trained_as_one_process(model.state_dict(), convnet)


def check_sync_batch_norm_with_uneven_batches():
    for lengths in ([5, 2], [7, 0]):
        whole, weights = torch.randn(7, 3, 4, requires_grad=True), torch.randn(7, 3, 4)
        (expected := nn.BatchNorm1d(3)(whole)).backward(weights)
        share = whole.detach().split(lengths)[RANK].npu().requires_grad_()
        (output := nn.SyncBatchNorm(3).npu()(share)).backward(weights.split(lengths)[RANK].npu())
        same(output, expected.detach().split(lengths)[RANK])
        if lengths[RANK]:
            same(share.grad, whole.grad.split(lengths)[RANK])


def check_fsdp():
    for options in ({}, {"use_orig_params": True, "sync_module_states": True}, {"cpu_offload": CPUOffload(True)}):
        model = FullyShardedDataParallel(
            mlp(), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), device_id=RANK, **options
        )
        assert sum(parameter.numel() for parameter in model.parameters()) < 200  # of 247
        state = train(model, RANK, SIZE).state_dict()
        if "cpu_offload" in options:
            state = {name: tensor.npu() for name, tensor in state.items()}
        assert_trained_as_one_process(state)


def sharded(**options):
    model = mlp()
    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


def check_fsdp2():
    model = train(sharded(), RANK, SIZE)
    assert model[0].weight.to_local().shape == (8, 6)
    assert_trained_as_one_process(model.state_dict())
    offloaded = train(sharded(offload_policy=CPUOffloadPolicy()), RANK, SIZE).state_dict()
    assert_trained_as_one_process({name: tensor.npu() for name, tensor in offloaded.items()})
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    assert_trained_as_one_process(train(sharded(mp_policy=policy), RANK, SIZE).state_dict(), tolerance=2e-2)


def check_fsdp_scales_gradients_by_default():
    model, scaler = FullyShardedDataParallel(mlp().npu()), ShardedGradScaler()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler.scale(model(torch.ones(2, 6).npu()).sum()).backward()
    if RANK == 1:
        next(model.parameters()).grad[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15  # on rank 0 too


def check_a_pipeline():
    inputs, targets = torch.randn(4, 6), torch.randn(4, 3)
    nn.functional.mse_loss((whole := mlp())(inputs), targets).backward()
    layers = slice(2, None) if RANK else slice(2)
    stage = PipelineStage(part := mlp().npu()[layers], RANK, SIZE, torch.device("npu", RANK))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    # torch 2.12's schedules fork CUDA's random state, whatever the device.
    with mock.patch("torch.random.fork_rng", functools.partial(torch.random.fork_rng, device_type="npu")):
        schedule.step(target=targets.npu()) if RANK else schedule.step(inputs.npu())
    same(part[0].weight.grad, whole[layers][0].weight.grad)


class Traced(nn.Module):
    """Dynamo starts only in a forward that is not torch's own."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, inputs):
        return self.layers(inputs)


def with_inductor():
    """Run by name. DDP makes some of its calls from the eager parts of the compiled code."""
    from torch._dynamo.testing import CompileCounterWithBackend

    for make_model in (mlp, convnet):
        model, counter = (
            nn.SyncBatchNorm.convert_sync_batchnorm(make_model()).npu(),
            CompileCounterWithBackend("inductor"),
        )
        train(torch.compile(DistributedDataParallel(Traced(model)), backend=counter), RANK, SIZE)
        assert counter.frame_count or make_model is convnet
        assert_trained_as_one_process(model.state_dict(), make_model)
    torch.compiler.reset()
    model, counter = (
        parallelize_module(mlp().npu(), init_device_mesh("npu", (SIZE,)), PLAN),
        CompileCounterWithBackend("inductor"),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    train(torch.compile(Traced(model), backend=counter, fullgraph=True), optimizer=optimizer)
    assert counter.frame_count
    assert_trained_as_one_process(model.state_dict())


def check_tensor_parallelism():
    model = parallelize_module(mlp().npu(), init_device_mesh("npu", (SIZE,)), PLAN)
    assert model[2].weight.to_local().shape == (6, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    assert_trained_as_one_process(train(model, optimizer=optimizer).state_dict())


def check_dtensors():
    mesh, whole = init_device_mesh("npu", (SIZE,)), torch.randn(5, 6)
    by_columns = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(placements=[Shard(1)])
    same(by_columns.to_local(), whole.chunk(SIZE, 1)[RANK])
    same((by_columns @ by_columns.T).full_tensor(), whole @ whole.T)
    first, second = randn(8, device_mesh=mesh, placements=[Shard(0)]).full_tensor().chunk(2)
    assert not torch.equal(first, second)
    dist.broadcast(first := (own := randn(8, device_mesh=mesh, placements=[Replicate()]).to_local()).clone(), 0)
    same(own, first.cpu())


def check_saving_a_distributed_checkpoint():
    model = sharded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    weights, momenta = get_state_dict(train(model, RANK, SIZE, optimizer=optimizer), optimizer)
    checkpoint.save({"model": weights, "optimizer": momenta}, checkpoint_id=FOLDER / "checkpoint")


main(globals(), backend=None)
