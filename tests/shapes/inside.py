"""Tests that run inside a shapes-only run. test_inside.py starts them."""

import copy
import ctypes
import io
import itertools
import math
import resource

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_npu
from drynpu.shapes import notes
from drynpu.shapes.bridge import is_hollow, is_true, native
from drynpu.sizing import HOLLOW_FROM
from operator_cases import CASES
from sweeps import WHOLE, sampled

NEVER = 2**40


@pytest.fixture
def assumed(monkeypatch):
    said = []
    monkeypatch.setattr(notes, "assumed", lambda operator, *_: said.append(operator.rpartition("::")[2]))
    yield said
    native.set_hollow_from(HOLLOW_FROM)


def hollow(*shape, **options):
    tensor = torch.randn(shape, device="npu", **options)
    assert tensor.is_npu and is_hollow(tensor)
    return tensor


def test_large_tensors_are_charged_and_take_none_of_the_hosts_memory():
    before, charged = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, torch.npu.memory_allocated()
    layer = torch.nn.Linear(2**14, 2**14, bias=False).npu()  # 1 GiB, first on the host
    layer(torch.ones(4, 2**14, device="npu")).sum().backward()
    assert torch.isfinite(layer.weight.grad).all()
    assert torch.npu.memory_allocated() - charged == pytest.approx(2 * 2**30, rel=1e-3)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 * 1024


def test_small_and_integer_tensors_are_computed():
    ids = torch.arange(100_000, device="npu")
    assert (ids % 7 == 0).nonzero().flatten().sum().item() == sum(range(0, 100_000, 7))
    small = torch.tensor([3.0, 1, 2], device="npu")
    assert small.softmax(0).argmax().item() == 0 and is_true(small * 2)
    assert torch.ones(8, 8192, device="npu").long().cumsum(1)[0, -1].item() == 8192  # a mask of floats
    assert not torch.zeros(8, 8192, device="npu").bool().any()


def test_what_is_read_is_finite_and_harmless():
    x = hollow(256, 256)
    loss = F.cross_entropy(x, torch.zeros(256, dtype=torch.long, device="npu"))
    assert not is_true(loss) and math.log(loss.item()) == 0 and 1 / x.norm().item() == 1
    assert all(map(math.isfinite, [(x[0, 0] / x[0, 1]).item(), x[0, :4].log().sum().item(), *x[0].tolist()]))
    assert not (x.isnan().any() or x.isinf().any() or (loss * 1e5).half().isinf())
    assert "tensor(" in repr(x)
    assert is_true(loss.detach().fill_(2)) and is_hollow(copy.deepcopy(x.cpu()))


def test_rejection_sampling_ends():
    for bound in (2, 0.04, 0.001):
        assert is_hollow(torch.nn.init.trunc_normal_(torch.empty(512, 512), std=0.02, a=-bound, b=bound))


def test_rules_and_shape_errors_still_raise():
    x = hollow(256, 256)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.randn(256, 256)
    with pytest.raises(RuntimeError, match="DT_DOUBLE"):
        torch.randn(256, 256, dtype=torch.float64).npu().expm1()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x @ x[:8]
    with pytest.raises(RuntimeError, match="must match"):
        x.add_(hollow(128, 256))
    with pytest.raises(RuntimeError, match="same dtype"):
        x @ x.bfloat16()
    with pytest.raises(torch.OutOfMemoryError):
        x.new_ones(2**18, 1) @ x.new_ones(1, 2**18)


@pytest.mark.parametrize("tokens", [16, 4096])
def test_routing_is_balanced_and_named(assumed, tokens):
    scores = (hollow(tokens, 4096) @ hollow(4096, 8)).softmax(-1)
    chosen = scores.topk(2).indices
    assert chosen.flatten().bincount().tolist() == [tokens // 4] * 8
    assert (chosen[:, 0] != chosen[:, 1]).all() and assumed == ["topk"]


def test_a_choice_avoids_what_is_masked_and_the_ends_of_a_vocabulary(assumed):
    scores = hollow(8, 4096)[:1] @ hollow(4096, 100)
    assert scores.argmax(-1).item() == scores.softmax(-1).multinomial(1).item() == 50
    scores[:, 10:90] = -math.inf
    assert scores.argmax(-1).item() == scores.softmax(-1).multinomial(1).item() == 90
    assert set(assumed) == {"argmax", "multinomial"}


def test_a_mask_of_hollow_values_selects_all_and_a_true_one_its_own(assumed):
    x = hollow(256, 256)
    rows = torch.arange(256, device="npu") < 100
    assert x[rows].shape == (100, 256) and not assumed
    x[rows] = x[rows] * 2
    assert x[x < 0].shape == x.masked_select(x > 0).shape == x.unique().shape == (256 * 256,)
    assert x.nonzero().shape == (256 * 256, 2)
    assert assumed == ["index", "masked_select", "_unique2", "nonzero"]


def test_fused_routing_is_balanced(assumed):
    _, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(hollow(4096, 16), None, 2)
    assert experts.flatten().bincount().tolist() == [512] * 16 and assumed


def test_compiled_code_keeps_its_integers_and_counters():
    @torch.compile(fullgraph=True)
    def step(x, mask, count):
        count += 1
        return (x * mask.cumsum(0)[:, None]).relu() @ x, mask.cumsum(0) * 2

    count, mask = torch.zeros((), dtype=torch.long, device="npu"), torch.ones(256, dtype=torch.long, device="npu")
    result, positions = step(hollow(256, 256), mask, count)
    assert is_hollow(result) and count.item() == 1 and positions.tolist() == list(range(2, 514, 2))
    assert not any(ctypes.string_at(result.data_ptr(), result.nbytes))


def test_a_level_computes_nothing():
    torch.use_deterministic_algorithms(True)
    try:
        result = hollow(256, 256).exp() @ hollow(256, 256).exp()
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(ctypes.string_at(result.data_ptr(), result.nbytes))


LOADERS = {
    "zip.pt": torch.load,
    "mapped.pt": lambda path: torch.load(path, mmap=True),
    "buffered.pt": lambda path: torch.load(io.BytesIO(path.read_bytes())),
    "to-card.pt": lambda path: torch.load(path, map_location="npu"),
    "legacy.pt": torch.load,
    "model.safetensors": safetensors.torch.load_file,
    "to-card.safetensors": lambda path: safetensors.torch.load_file(path, "npu:0"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loading_reads_only_the_shapes_of_large_floats(name, checkpoints):
    state = LOADERS[name](checkpoints / name)
    large = state["large"]
    assert (large.shape, large.dtype, large.is_npu) == ((256, 256), torch.bfloat16, "card" in name)
    assert is_hollow(large) and b"\x80\x3f" * 64 not in ctypes.string_at(large.data_ptr(), large.nbytes)  # the ones
    assert state["small"].tolist() == [1, 2, 3] and state["ids"].sum().item() == sum(range(20_000))


@pytest.fixture
def checkpoints(request):
    return request.config.invocation_params.dir


def layouts(results):
    tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor) and each.layout == torch.strided]
    return [(each.shape, each.dtype, each.is_contiguous(), each.untyped_storage().nbytes()) for each in tensors]


def both_ways(prepare, call):
    for size in (NEVER, 1):
        native.set_hollow_from(NEVER)
        arguments = prepare()
        native.set_hollow_from(size)
        yield layouts(call(*arguments))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", sampled(CASES, 30), ids=str)
def test_fused_operators_give_the_same_layouts(case, assumed):
    native.set_hollow_from(NEVER)
    *args, kwargs = case.arguments()
    true, found = both_ways(lambda: case.place(args, kwargs), lambda a, k: case.outcome(case.function(*a, **k), a))
    assert found == true != []


@pytest.mark.filterwarnings("ignore")
def test_torchs_operators_give_the_same_layouts(assumed):
    if not WHOLE:
        pytest.skip("part of `make sweeps`")
    native.set_hollow_from(NEVER)
    from opinfo import OPERATORS, arguments_on, tensors

    def call(op, args, kwargs):
        results = tensors(op(*args, **kwargs))
        ends = [each for each in results if each.requires_grad and each.layout == torch.strided]
        starts = [each for each in tensors((args, kwargs)) if each.requires_grad]
        return results, ends and torch.autograd.grad(ends, starts, list(map(torch.ones_like, ends)), allow_unused=True)

    wrong, compared = {}, 0
    for (name, op), dtype in itertools.product(OPERATORS.items(), (torch.float32, torch.bfloat16)):
        native.set_hollow_from(NEVER)
        samples = op.sample_inputs("cpu", dtype, op.supports_autograd) if dtype in op.supported_dtypes("cpu") else ()
        for sample in list(itertools.islice(samples, 12)):
            outcomes = both_ways(lambda: (op, *arguments_on("npu", op, sample)), call)  # noqa: B023
            try:
                true = next(outcomes)
            except Exception:  # the card refuses it
                continue
            assumed.clear()
            compared += 1
            if (found := next(outcomes)) != true and not assumed and all(math.prod(each[0]) for each in true):
                wrong[name] = true, found
    assert compared > 5000 and not wrong
