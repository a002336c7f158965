"""Checks for a process of their own, since the transfer cannot be undone. test_transfer.py runs them."""

import copy
import io
import json
import pickle
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_npu

EARLIER_GENERATOR = torch.Generator()
with warnings.catch_warnings(record=True) as NOTICES:
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

FIRST, SECOND = torch.device("npu:0"), torch.device("npu:1")
NO_CUDA = (AssertionError, RuntimeError)  # which one depends on torch's build


def test_it_announces_itself():
    notices = {notice.category: str(notice.message) for notice in NOTICES}
    assert "hccl" in notices[ImportWarning] and "torch.jit.script" in notices[RuntimeWarning]


@pytest.mark.parametrize("device", ["cuda:1", torch.device("cuda", 1), 1])
def test_every_spelling_of_a_device(device):
    x = torch.arange(2.0)
    made = [
        *(x.to(device), x.to(device=device), x.to(device, torch.half), x.new_ones(2, device=device)),
        *(torch.zeros(2, device=device), torch.tensor([1], device=device), torch.randn_like(x, device=device)),
        *(torch.fft.fftfreq(4, device=device), torch.UntypedStorage(4, device=device)),
        *(nn.Linear(1, 1).to(device).weight, nn.Linear(1, 1, device=device).weight),
        nn.Linear(1, 1, device="meta").to_empty(device=device).weight,
        nn.LazyLinear(2).to(device)(x.to(device)),
    ]
    assert {value.device for value in made} == {SECOND} and made[0].tolist() == [0, 1]
    with torch.cuda.device(device):
        assert torch.cuda.current_device() == 1 and x.cuda().device == SECOND
    assert torch.cuda.memory_allocated(device) == torch.npu.memory_allocated(1) > 0
    assert torch.cuda.get_device_name(device).startswith("Ascend")


def test_other_arguments_are_left_alone():
    x = torch.full((2,), 1)
    assert x.device.type == "cpu" and not x.is_cuda and x.to(torch.half, True).device.type == "cpu"
    assert x.cuda(1).to("cpu").tolist() == [1, 1] and torch.zeros(1, device=None).device.type == "cpu"


def test_torch_cuda_is_torch_npu():
    x = torch.ones(2).pin_memory().cuda(non_blocking=True)
    assert repr(x) == "tensor([1., 1.], device='npu:0')"
    assert x.is_cuda and x.device == FIRST == nn.Linear(1, 1).cuda().weight.device
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and torch.get_device_module("cuda") is torch.npu
    assert torch.cuda.Stream is torch.npu.Stream and torch.cuda.default_generators == torch.npu.default_generators
    assert (torch.cuda.DoubleTensor([1]).dtype, torch.cuda.LongTensor([1]).device) == (torch.float32, FIRST)
    assert getattr(torch.npu, "NPUGraph", torch.cuda.CUDAGraph) is torch.cuda.CUDAGraph


def test_default_devices():
    with torch.device("cuda:1"):
        assert torch.ones(1).device == SECOND
    torch.set_default_device("cuda")
    try:
        assert nn.Linear(1, 1).weight.device == FIRST
    finally:
        torch.set_default_device(None)


def test_generators_and_events():
    generator = torch.Generator(device="cuda").manual_seed(3)
    torch.cuda.manual_seed(3)
    assert torch.equal(torch.rand(4, device="cuda", generator=generator), torch.rand(4, device="cuda"))
    assert isinstance(EARLIER_GENERATOR, torch.Generator) and not isinstance(1, torch.Generator)
    for clone in (copy.deepcopy(torch.Generator().manual_seed(5)), pickle.loads(pickle.dumps(EARLIER_GENERATOR))):
        assert isinstance(clone, torch.Generator) and clone.device.type == "cpu"
    assert torch.Event("cuda").device.type == "npu" and isinstance(torch.cuda.Event(), torch.Event)


@pytest.mark.parametrize(
    ("autocast", "scaler"),
    [
        (lambda: torch.autocast("cuda"), lambda: torch.amp.GradScaler("cuda")),
        (lambda: torch.amp.autocast(device_type="cuda"), lambda: torch.GradScaler()),
        (lambda: torch.cuda.amp.autocast(), lambda: torch.cuda.amp.GradScaler()),
        (lambda: torch.cuda.amp.autocast_mode.autocast(), lambda: torch.cuda.amp.grad_scaler.GradScaler()),
    ],
)
def test_mixed_precision_skips_a_step_that_overflows(autocast, scaler):
    model, scaler = nn.Linear(2, 1).cuda(), scaler()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.clone()
    with autocast():
        output = model(torch.ones(1, 2).cuda())
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert output.dtype == torch.float16 and scaler.get_scale() == 2**15 and torch.equal(model.weight, before)


def test_loading(monkeypatch):
    def saved():
        torch.save(torch.arange(2), file := io.BytesIO())
        return io.BytesIO(file.getvalue())

    for place in ("cuda:1", torch.device("cuda:1"), {"cpu": "cuda:1"}, lambda storage, tag: storage.cuda(1)):
        assert torch.load(saved(), map_location=place).device == SECOND
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        from_a_gpu = saved()
    loaded = torch.load(from_a_gpu)
    assert loaded.device == SECOND and loaded.tolist() == [0, 1]


def test_what_the_vendors_leaves_is_left():
    x = torch.ones(1).cuda()
    assert torch.device("cuda").type == "cuda" != x.device.type and torch.cuda.get_device_capability() is None
    for call in (
        lambda: torch.asarray([1], device="cuda"),
        lambda: x.type("torch.cuda.HalfTensor"),
        lambda: x.cuda("cuda:0"),
    ):
        with pytest.raises((*NO_CUDA, TypeError, ValueError)):
            call()
    assert torch.cuda.memory.memory_allocated is not torch.npu.memory_allocated
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled("npu") and not torch.is_autocast_enabled("cuda")


def test_a_files_name_is_rewritten_as_on_the_card():
    torch.save(1, "cuda.pt")
    with pytest.raises(FileNotFoundError, match="npu.pt"):
        torch.load("cuda.pt")
    assert torch.load(Path("cuda.pt")) == 1


def test_scripting_is_off():
    module = nn.ReLU()
    assert torch.jit.script(module) is module and torch.jit.script_method(len) is len


def test_the_profiler_is_the_vendors(capsys):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(
        activities=activities,
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=1),
        on_trace_ready=torch.profiler.tensorboard_trace_handler("traces"),
        experimental_config=torch._C._profiler._ExperimentalConfig(),
    ) as prof:
        for _ in range(2):
            torch.ones(2).cuda().sin()
            prof.step()
    (trace,) = Path("traces").glob("*_ascend_pt/*/trace_view.json")
    assert [event["name"] for event in json.loads(trace.read_text())].count("aten::sin") == 1
    err = capsys.readouterr().err
    assert (
        isinstance(prof, torch_npu.profiler.profile) and "dropped experimental_config" in err and "Invalid" not in err
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_is_converted_too(backend):
    def function(x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            product = x.cuda() @ torch.ones(2, 2, device="cuda")
        return product + x.to("cuda").to(torch.bfloat16) + x.new_ones(2, device=torch.device("cuda")).bfloat16()

    result = torch.compile(function, backend=backend, fullgraph=True)(torch.eye(2))
    assert (result.device, result.dtype, result.tolist()) == (FIRST, torch.bfloat16, [[3, 2], [2, 3]])


def test_nccl_is_hccl():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    assert dist.is_nccl_available() and dist.ProcessGroupNCCL.Options().hccl_config == {}
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    try:
        assert dist.get_backend() == dist.get_backend(dist.new_group([0], backend="nccl")) == "hccl"
        mesh = init_device_mesh("cuda", (1,))
        assert mesh.device_type == "npu"
        for wrap in (
            lambda model: nn.parallel.DistributedDataParallel(model.cuda(), device_ids=["cuda:0"]),
            lambda model: FullyShardedDataParallel(model, device_id=torch.device("cuda:0")),
            lambda model: fully_shard(model, mesh=mesh),
        ):
            model = wrap(nn.Linear(2, 1, bias=False))
            model(torch.ones(3, 2).cuda()).sum().backward()
            gradient = next(model.parameters()).grad
            assert gradient.is_npu and gradient.sum().item() == 6
        dcp.save({"x": torch.arange(2).cuda()}, checkpoint_id="checkpoint")
        dcp.load(state := {"x": torch.zeros(2, dtype=torch.long).cuda()}, checkpoint_id="checkpoint")
        assert state["x"].tolist() == [0, 1]
    finally:
        dist.destroy_process_group()


def test_listed_library_functions_see_no_cuda():
    from accelerate.utils import imports

    assert not imports.is_cuda_available() and torch.cuda.is_available()


def test_the_example_trains(capsys):
    example = Path(__file__).parents[2] / "examples/cuda_script.py"
    assert "npu" not in example.read_text().replace("input", "")
    assert runpy.run_path(str(example))["accuracy"] > 0.9
    assert "Training on npu:0 (Ascend" in capsys.readouterr().out


def test_a_stream_takes_a_cuda_device():
    assert torch.cuda.Stream(device=torch.device("cuda")).device == torch.device("npu:0")
    assert torch.cuda.Stream("cuda:1").device == torch.device("npu:1")
