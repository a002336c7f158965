"""Each operator against its naive formula, and through torch's checks. The cases are in operator_cases/."""

import re
import sys
from functools import partial

import pytest
import torch
from torch._C import DispatchKey as Key
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from drynpu import ops
from drynpu.ascend.names import is_vendor_name
from drynpu.ascend.operators import SCHEMAS
from drynpu.ops import blocks
from drynpu.ops.families import OPERATORS
from helpers import ROOT, assert_same, run
from operator_cases import CASES, to_double, to_npu
from sweeps import sampled

DIFFERENTIABLE = [case for case in CASES if OPERATORS[case.overload].backward]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CONSTANT = {"npu_cross_entropy_loss": 1}  # how many leading arguments have a gradient, if not all
every = pytest.mark.parametrize("case", CASES, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")


def some(count):
    """Each way to write to an argument, and `count` others."""
    always = "npu_scatter_nd_update_", "npu_kv_rmsnorm_rope_cache-Norm", "_npu_paged_attention"
    return sampled(CASES, count, always=[case for case in CASES if str(case) in always])


def tracked(case, args):
    leading = args[: CONSTANT.get(case.overload)]
    return [x.requires_grad_() for x in leading if isinstance(x, torch.Tensor) and x.is_floating_point()]


def assert_matches(results, expected, loosest=torch.float32):
    results, expected = tree_leaves(results), tree_leaves(expected)
    assert len(results) >= len(expected) > 0
    for result, wanted in zip(results, expected, strict=False):
        if wanted is not None:
            assert result.is_npu
            tolerance = max(TOLERANCES[result.dtype], TOLERANCES[loosest]) if wanted.is_floating_point() else 0
            torch.testing.assert_close(to_double(result.cpu()), to_double(wanted), rtol=tolerance, atol=tolerance)


@pytest.fixture(params=[blocks.BLOCK_ELEMENTS, 9], ids=["whole", "in blocks"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", request.param)


def test_every_operator_has_a_case_and_a_real_name():
    tested_elsewhere = {
        "npu_apply_adam_w",
        "empty_with_format",
        "get_npu_format",
        *filter(re.compile("workspace|infer_output").search, OPERATORS),
    }
    tested_elsewhere |= {schema.overload for schema in SCHEMAS if schema.kind.endswith(("communicating", "stand-in"))}
    assert {case.overload for case in CASES} | tested_elsewhere == set(OPERATORS)
    composites = {name: operator.plan is None for name, operator in OPERATORS.items()}
    assert {schema.overload: schema.kind.endswith(("composite", "stand-in")) for schema in SCHEMAS} == composites
    assert all(is_vendor_name(f"torch_npu.{name}") for name in ops.exports())


def test_the_manuals_table_is_current():
    run(sys.executable, ROOT / "tools/write_operator_table.py", "--check")


@every
def test_values(case, any_block_size):
    *args, kwargs = case.arguments()
    assert_matches(case.run(args, kwargs), case.naive(*to_double(args), **to_double(kwargs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradients(case, dtype, any_block_size):
    *args, kwargs = case.arguments()
    for index, value in enumerate(args[: CONSTANT.get(case.overload)]):
        if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
            args[index] = value.to(dtype)
    kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, kwargs)
    on_npu, on_host = to_npu(args), to_double(args)
    inputs, naive_inputs = tracked(case, on_npu), tracked(case, on_host)
    results, expected = (
        tree_leaves(case.function(*on_npu, **to_npu(kwargs))),
        tree_leaves(case.naive(*on_host, **to_double(kwargs))),
    )
    chosen = OPERATORS[case.overload].backward.differentiable
    assert [index for index, x in enumerate(results) if getattr(x, "requires_grad", False)] == list(chosen)
    grads = [torch.randn(results[index].shape).to(results[index].dtype) for index in chosen]
    found = torch.autograd.grad([results[index] for index in chosen], inputs, to_npu(grads))
    wanted = torch.autograd.grad([expected[index] for index in chosen], naive_inputs, to_double(grads))
    assert_matches([results[0], found], [expected[0], wanted], loosest=grads[0].dtype)


@pytest.mark.parametrize("case", [case for case in CASES if case.overload == "npu_rotary_mul"], ids=str)
def test_the_rotary_gradient_with_constant_angles(case):
    x, *constants, _ = case.arguments()
    on_npu, grad = x.npu().requires_grad_(), torch.randn_like(x)
    found = torch.autograd.grad(case.function(on_npu, *to_npu(constants)), on_npu, grad.npu())
    assert_matches(found, torch.autograd.grad(case.naive(x.requires_grad_(), *constants), x, grad))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32], ids=str)
def test_a_cache_of_integers(dtype):
    token, cache = torch.arange(4).view(1, 1, 4).to(dtype), torch.zeros(2, 1, 1, 4, dtype=dtype).npu()
    torch_npu.npu_scatter_pa_kv_cache(*to_npu([token, token]), cache, cache, torch.tensor([1]).npu(), cache_mode="Norm")
    assert cache.is_npu and cache.cpu().flatten(1).tolist() == [[0] * 4, [0, 1, 2, 3]]


def test_merged_tokens_round_ties_to_even():
    rows, index, probs = torch.randn(1200, 1024).bfloat16(), torch.randperm(1200).int(), torch.full((300, 4), 0.25)
    merged = torch_npu.npu_moe_token_unpermute(*to_npu([rows, index, probs.bfloat16()]))
    assert_same(merged, rows[index].view(300, 4, -1).double().mean(1).bfloat16(), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Input #.* is not a double precision")
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradcheck(case):
    *args, kwargs = to_npu(case.arguments())
    args = [torch.float32 if isinstance(value, torch.dtype) else value for value in args]
    tracked(case, args)
    options = {"eps": 1e-2, "atol": 1e-2, "rtol": 1e-2, "check_batched_grad": False}
    assert torch.autograd.gradcheck(lambda *args: tree_leaves(case.function(*args, **kwargs))[0], args, **options)


@pytest.mark.sweep
@pytest.mark.parametrize("case", some(20), ids=str)
def test_opcheck(case):
    *args, kwargs = case.arguments()
    args, kwargs = case.place(args, kwargs)
    if case in DIFFERENTIABLE:
        tracked(case, args)
    # torch's autograd check refuses tracked tensors on any out-of-tree device. It looks for these kernels.
    checks = "test_schema", "test_faketensor", "test_aot_dispatch_dynamic"
    assert any(map(case.op.has_kernel_for_dispatch_key, (Key.Autograd, Key.CompositeImplicitAutograd)))
    torch.library.opcheck(case.op, tuple(args), kwargs, test_utils=checks)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:drynpu. Inductor cannot take auto_functionalized")
@pytest.mark.parametrize(
    ("case", "backend"),
    [*((case, "aot_eager") for case in some(20)), *((case, "inductor") for case in some(4))],
    ids=str,
)
def test_compiles_whole(case, backend):
    *args, kwargs = case.arguments()
    torch.compiler.reset()
    operator = case.function
    compiled = torch.compile(lambda *args, **kwargs: operator(*args, **kwargs), backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = case.run(args, kwargs, compiled)
    assert_matches(results, case.naive(*to_double(args), **to_double(kwargs)))


@every
def test_the_plan_describes_the_results(case):
    *args, kwargs = case.arguments()
    real, mode = case.run(args, kwargs), FakeTensorMode(shape_env=ShapeEnv())
    args, kwargs = tree_map_only(torch.Tensor, partial(mode.from_tensor, static_shapes=True), case.place(args, kwargs))
    with mode:
        planned = case.outcome(case.function(*args, **kwargs), args)
    for result, plan in zip(real, planned, strict=True):
        if isinstance(result, torch.Tensor):
            assert (result.dtype, result.device, result.dim()) == (plan.dtype, plan.device, plan.dim())
            assert all(isinstance(size, torch.SymInt) or size == result.shape[at] for at, size in enumerate(plan.shape))


@pytest.mark.parametrize("case", [case for case in CASES if case.writes], ids=str)
def test_a_write_is_made_at_the_replay_and_not_at_the_capture(case):
    *given, options = case.arguments()
    (args, kwargs), graph = case.place(given, options), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        results = case.function(*args, **kwargs)
    for at in case.writes:
        assert_same(args[at], given[at], rtol=0, atol=0)
    graph.replay()
    assert_matches(case.outcome(results, args), case.naive(*to_double(given), **to_double(options)))


@every
def test_autocast_changes_nothing(case):
    *args, kwargs = case.arguments()
    plain = case.run(args, kwargs)
    with torch.autocast("npu", torch.bfloat16):
        torch.testing.assert_close(case.run(args, kwargs), plain, rtol=0, atol=0)


@every
def test_inputs_are_left_alone_and_the_card_is_kept(case):
    *given, options = case.arguments()
    args, kwargs = case.place(given, options, "npu:1")
    results = case.outcome(case.function(*args, **kwargs), args)
    assert {str(x.device) for x in results if isinstance(x, torch.Tensor)} - {"cpu"} == {"npu:1"}
    if OPERATORS[case.overload].plan:
        kept = [(new, old) for at, (new, old) in enumerate(zip(args, given, strict=True)) if at not in case.writes]
        for new, old in [*kept, (kwargs, options)]:
            for after, before in zip(tree_leaves(new), tree_leaves(old), strict=True):
                assert not isinstance(before, torch.Tensor) or torch.equal(after.cpu(), before)
    with pytest.raises(RuntimeError, match="'CPU' backend|Expected an NPU tensor"):
        case.function(*given, **options)
