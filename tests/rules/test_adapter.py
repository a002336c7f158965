"""Beside each call that the adapter refuses, the nearest that runs. `test_profile.py` has each predicate's example."""

import io
import os
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_npu
from agreement import findings_of
from drynpu.ascend.rules import RULES
from drynpu.state import allocator_config
from helpers import ROOT, assert_same, dry_run, run

DOUBLE = torch.float64


def rules_of(function, *args):
    return {rule for rule, _, _ in findings_of(function, *args)[1]}


def cast(x, dtype):
    return x.to(x.device, dtype)


def step(optimizer, x, **options):
    weight = x.clone().requires_grad_()
    weight.grad = x.clone()
    optimizer([weight], lr=0.5, **options).step()
    return weight.detach()


def grid_gradient(x, *size):
    theta = x[0, : len(size) - 2, : len(size) - 1][None].requires_grad_()
    return torch.autograd.grad(F.affine_grid(theta, size, False).sum(), theta)[0]


PAIRS = {
    "only supported Float": (lambda x: torch.linalg.svdvals(cast(x, DOUBLE)), torch.linalg.svdvals),
    "should not be float64": (lambda x: cast(x, DOUBLE).argsort(stable=True), lambda x: x.argsort(stable=True)),
    "not support torch.fp64": (
        lambda x: F.interpolate(cast(x[None], DOUBLE), 3, mode="bilinear"),
        lambda x: F.interpolate(x[None], 3, mode="bilinear"),
    ),
    "expected dtype Float but got dtype Half": (
        lambda x: torch.stack([x], out=x[None].half()),
        lambda x: torch.stack([x.half()], out=x[None].half()),
    ),
    "needs 4d": (lambda x: grid_gradient(x, 1, 1, 2, 2, 2), lambda x: grid_gradient(x, 1, 1, 2, 2)),
    "step must be nonzero": (
        lambda x: torch.arange(0, 2, 0.5, dtype=torch.int32, device=x.device),
        lambda x: torch.arange(0, 4, 1.5, dtype=torch.int32, device=x.device),
    ),
    "float64": (lambda x: F.pdist(x[0], 1e39), lambda x: F.pdist(x[0], torch.inf)),
    "half or float or int32": (
        lambda x: torch._foreach_neg([cast(x, DOUBLE)]),
        lambda x: torch._foreach_neg([cast(x, DOUBLE)[:, ::2]])[0],  # with gaps, it goes tensor by tensor
    ),
    "half, float, int32 or bfloat16": (
        lambda x: torch._foreach_sub([x.long()], 1),
        lambda x: torch._foreach_sub([x.long()], 0.5)[0],
    ),
    "half, float or bfloat16": (
        lambda x: torch._foreach_exp([cast(x, DOUBLE)]),
        lambda x: step(torch.optim.Adam, x),
    ),
    "momentum must be positive": (
        lambda x: step(torch.optim.SGD, x, fused=True),
        lambda x: step(torch.optim.SGD, x, fused=True, momentum=0.9),
    ),
}


@pytest.mark.parametrize("phrase", PAIRS)
def test_a_check_refuses_what_the_cpu_takes_and_not_its_neighbour(phrase):
    refused, neighbour = PAIRS[phrase]
    x = torch.rand(4, 4, 4) * 4
    if torch.__version__ >= "2.13":  # an older CPU kernel may refuse it too
        refused(x)
    with pytest.raises(RuntimeError, match=phrase):
        refused(x.npu())
    assert_same(neighbour(x.npu()), neighbour(x))


def test_an_out_that_no_cast_reaches_is_refused_in_the_cpus_words():
    x = torch.ones(2).npu()
    with pytest.raises(RuntimeError, match="Float can't be cast to the desired output type Char"):
        torch.addcmul(x, x, x, out=x.char())


@pytest.fixture
def internal_formats(monkeypatch):
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)


@pytest.fixture
def group():
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_weight_in_nz_has_no_dimension_of_one(internal_formats):
    x = torch.ones(4, 16).half().npu()
    for _ in range(2):  # the same shapes, with another verdict
        assert F.linear(x, x[:1].clone()).is_npu and F.linear(x, torch_npu.npu_format_cast(x, 29)).is_npu
        with pytest.raises(RuntimeError, match="n = 1 or k = 1 when format is FRACTAL_NZ"):
            F.linear(x, torch_npu.npu_format_cast(x[:1].clone(), 29), x[0, :1])


def test_hccl_takes_a_tensor_in_nz_only_from_its_start(internal_formats, group):
    experts = torch_npu.npu_format_cast(torch.ones(2, 16, 16).half().npu(), 29)
    dist.broadcast(experts[0], 0)
    with pytest.raises(RuntimeError, match="storage_offset must be 0"):
        dist.broadcast(experts[1], 0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_past_its_refusal_a_reduction_has_its_true_value(dtype, group):
    def reduce(x, out):
        factor = torch_npu.distributed._make_hccl_premul_sum(2.0)
        dist.all_reduce(x, factor)
        dist.all_reduce(x, dist.ReduceOp.AVG)
        dist.reduce_scatter(out, [x], factor)
        return out.cpu().float().tolist()

    values, found = findings_of(reduce, *(torch.tensor([1, 3]).to(dtype).npu() for _ in range(2)))
    assert values == [4, 12] and "hccl-reduce-dtype" in {rule for rule, _, _ in found}


@pytest.mark.filterwarnings("ignore:HCCL doesn't support gather")
def test_gather_takes_no_group_dst(group):
    gathered = [None]
    dist.gather_object("x", gathered, dst=0)
    assert gathered == ["x"]
    with pytest.raises(TypeError, match="group_dst"):
        dist.gather_object("x", gathered, group_dst=0)
    with pytest.raises(TypeError, match="group_dst"):
        dist.gather(torch.ones(1).npu(), [torch.ones(1).npu()], group_dst=0)
    assert dist.gather is dist.distributed_c10d.gather


@pytest.mark.skipif(not hasattr(torch.ops.aten.mm, "dtype"), reason="out_dtype came with torch 2.8")
def test_a_product_takes_an_out_dtype():
    x = torch.randn(2, 4, 4).half()
    card, wide = x.npu(), x.float()
    assert_same(torch.mm(card[0], card[1], out_dtype=torch.float32), wide[0] @ wide[1])
    assert_same(torch.baddbmm(card, card, card, torch.float32, beta=2), torch.baddbmm(wide, wide, wide, beta=2))
    assert_same(torch.bmm(card, card, torch.float32, out=torch.empty(0).npu()), wide @ wide)


def test_the_legacy_format_takes_no_npu_tensor():
    x = torch.ones(2).npu()
    torch.save(x.cpu(), io.BytesIO(), _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match="NPUStorageImpl"):
        torch.save({"x": x}, io.BytesIO(), _use_new_zipfile_serialization=False)
    assert rules_of(pickle.dumps, x) == {"pickled-tensor"}


def test_dlpack_takes_no_float8():
    x = torch.ones(2, dtype=torch.uint8).npu()
    assert_same(torch.from_dlpack(x), x.cpu())
    with pytest.raises(RuntimeError, match="float8 types are not supported by dlpack"):
        torch.utils.dlpack.to_dlpack(x.view(torch.float8_e5m2))


def test_a_modules_moves_are_the_vendors():
    assert torch.nn.Linear(2, 2).npu(1).weight.device == torch.device("npu:1")
    with pytest.raises(TypeError, match="vendor-signature"):
        torch.nn.Linear(2, 2).npu("npu:1")
    volume = torch.nn.Conv3d(2, 2, 2).to("npu", torch.float16, memory_format=torch.channels_last_3d)
    assert volume.weight.is_npu and volume.weight.is_contiguous() and volume.weight.dtype == torch.float16
    assert not torch.nn.Conv3d(2, 2, 2).to(memory_format=torch.channels_last_3d).weight.is_contiguous()
    with pytest.raises(RuntimeError, match="channels-last"):
        torch.nn.Conv2d(2, 2, 2).to("npu", memory_format=torch.channels_last)


def test_a_stream_has_no_priority_to_read():
    stream = torch.npu.Stream(priority=-1)
    for ask in (lambda: stream.priority, torch.npu.Stream.priority_range):
        with pytest.raises(RuntimeError, match="not support Stream"):
            ask()
    assert findings_of(lambda: stream.priority)[0] == -1


def test_an_external_events_record_serves_one_wait():
    event = torch.npu.ExternalEvent()
    for _ in range(2):
        event.record()
        event.wait()
    with pytest.raises(RuntimeError, match="multiple wait operations"):
        event.wait()


@pytest.mark.parametrize(
    ("text", "error", "phrase"),
    [
        ("backend:native", ValueError, "Unrecognized key 'backend'"),
        ("expandable_segments:true", ValueError, "'True' or 'False'"),
        ("max_split_size_mb:16", ValueError, "too small"),
        ("garbage_collection_threshold:1", ValueError, "is invalid"),
        ("roundup_power2_divisions:[256:1,>:3]", ValueError, "power of 2"),
        ("segment_size_mb:600", RuntimeError, r"must be \[20, 512\]"),
        ("page_size:2m", RuntimeError, "Unsupported page_size"),
        ("garbage_collection_threshold:0.6, expandable_segments:True", RuntimeError, "cannot be enabled with"),
    ],
)
def test_the_allocator_refuses_an_option(text, error, phrase):
    with pytest.raises(error, match=phrase):
        allocator_config.parse(text)


def test_the_allocator_takes_fewer_options_while_it_runs():
    text = "garbage_collection_threshold:0.6,roundup_power2_divisions:[256:1,>:4],max_split_size_mb:64,"
    assert len(allocator_config.parse(text)) == 3
    with pytest.raises(ValueError, match="unsupported setting: garbage"):
        torch.npu.memory._set_allocator_settings(text)


def test_either_variable_sets_the_allocator_but_not_both():
    program = "import torch; print(torch.npu.get_per_process_memory_fraction())"
    one = {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.5"}
    assert dry_run(program, env=one).stdout == "0.5\n"
    assert "set only one" in dry_run(program, env={**one, "PYTORCH_NPU_ALLOC_CONF": ""}, status=1).stderr


@pytest.mark.slow
def test_a_loaders_workers_cannot_use_the_card_even_before_their_parent_has():
    program = """
        import torch
        move = lambda batch: torch.tensor(batch).npu().cpu()
        loader = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=move, multiprocessing_context="fork")
        assert not torch.npu.is_initialized()
        list(loader)
    """
    assert "Cannot re-initialize NPU" in dry_run(program, status=1).stderr


def test_new_memory_is_filled_only_once_that_is_asked_for():
    program = """
        import torch
        torch.use_deterministic_algorithms(True)
        for _ in range(2):
            made = torch.empty(2**20, device="npu"), torch.ones(1, device="npu").resize_(2**20)[1:]
            print(*(x.isnan().all().item() for x in made))
            torch.utils.deterministic.fill_uninitialized_memory = True
    """
    assert dry_run(program).stdout.split() == ["False", "False", "True", "True"]


def test_autocast_reaches_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    x = torch.randn(1, 1, 16, 16).npu()
    with torch.autocast("npu", dtype=torch.bfloat16):
        assert flex_attention(x, x, x).dtype == torch.bfloat16


def test_pooling_is_noted_only_if_it_returns_its_indices():
    x = torch.rand(1, 1, 4, 4).npu()
    assert rules_of(lambda: F.max_pool2d(x, 2)) == set()
    assert rules_of(torch.nn.MaxPool2d(2, return_indices=True), x) == {"pool-indices"}
    assert_same(F.max_pool2d(x, 2, return_indices=True)[1], F.max_pool2d(x.cpu(), 2, return_indices=True)[1])


def recorded_rules():
    lines = (ROOT / "tools/adapter_checks.tsv").read_text().splitlines()
    verdicts = [line.split("\t")[1] for line in lines if not line.startswith("#")]
    return {rule for verdict in verdicts if verdict.startswith("rule:") for rule in verdict[5:].split()}


def test_the_record_of_checks_names_real_rules():
    assert recorded_rules() and recorded_rules() <= set(RULES)


def test_the_tool_finds_a_new_check_for_this_release_alone(tmp_path):
    kernels = tmp_path / "op_plugin/ops/opapi"
    os.makedirs(kernels), os.makedirs(tmp_path / "op_plugin/config")
    (tmp_path / "op_plugin/config/op_plugin_functions.yaml").write_text("official:\n  - func: relu(Tensor self)\n")
    (kernels / "Relu.cpp").write_text(
        "at::Tensor relu(Tensor x) {\n#if VERSION_BETWEEN(V2R1, V2R4)\nTORCH_CHECK(old);\n#endif\n"
        '// TORCH_CHECK(gone);\nTORCH_CHECK(f(x), "a :)");\n}'
    )
    printed = run(sys.executable, ROOT / "tools/list_adapter_checks.py", tmp_path, tmp_path, status=1).stdout
    (new,) = (line.split("\t") for line in printed.splitlines() if line.startswith("NEW"))
    assert (new[1], new[3]) == ("Relu.cpp:6", 'TORCH_CHECK(f(x), "a :)")')
