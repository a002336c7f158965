"""Each operator against its naive formula, and through torch's checks. The cases are in operator_cases.py."""

import sys

import pytest
import torch
from torch._C import DispatchKey as Key
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_npu
from drynpu.ascend.names import is_vendor_name
from drynpu.ascend.operators import SCHEMAS
from drynpu.device import ops
from drynpu.device.ops import blocks
from drynpu.device.ops.families import OPERATORS
from helpers import ROOT, assert_same, run
from operator_cases import CASES, to_double, to_npu

DIFFERENTIABLE = [case for case in CASES if OPERATORS[case.overload].backward]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
CONSTANT = {"npu_cross_entropy_loss": 1}  # how many leading arguments have a gradient, if not all
every = pytest.mark.parametrize("case", CASES, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")


def public(case):
    return getattr(torch_npu, OPERATORS[case.overload].name)


def overload(case):
    name, _, variant = case.overload.partition(".")
    return getattr(getattr(torch.ops.npu, name), variant or "default")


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
    tested_elsewhere = {"npu_apply_adam_w", "get_npu_format", "_npu_fused_infer_attention_score_get_max_workspace"}
    assert {case.overload for case in CASES} | tested_elsewhere == set(OPERATORS)
    composites = {name: operator.plan is None for name, operator in OPERATORS.items()}
    assert {schema.overload: schema.kind == "composite" for schema in SCHEMAS} == composites
    assert all(is_vendor_name(f"torch_npu.{name}") for name in ops.exports())


def test_the_manuals_table_is_current():
    run(sys.executable, ROOT / "tools/write_operator_table.py", "--check")


@every
def test_values(case, any_block_size):
    *args, kwargs = case.arguments()
    results = public(case)(*to_npu(args), **to_npu(kwargs))
    assert_matches(results, case.naive(*to_double(args), **to_double(kwargs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradients(case, dtype, any_block_size):
    *args, kwargs = case.arguments()
    for index, value in enumerate(args[: CONSTANT.get(case.overload)]):
        if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
            args[index] = value.to(dtype)
    on_npu, on_host = to_npu(args), to_double(args)
    inputs, naive_inputs = tracked(case, on_npu), tracked(case, on_host)
    results, expected = tree_leaves(public(case)(*on_npu, **kwargs)), tree_leaves(case.naive(*on_host, **kwargs))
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
    found = torch.autograd.grad(public(case)(on_npu, *to_npu(constants)), on_npu, grad.npu())
    assert_matches(found, torch.autograd.grad(case.naive(x.requires_grad_(), *constants), x, grad))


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
    assert torch.autograd.gradcheck(lambda *args: tree_leaves(public(case)(*args, **kwargs))[0], args, **options)


@every
def test_opcheck(case):
    *args, kwargs = to_npu(case.arguments())
    if case in DIFFERENTIABLE:
        tracked(case, args)
    # torch's autograd check refuses tracked tensors on any out-of-tree device. It looks for these kernels.
    checks = "test_schema", "test_faketensor", "test_aot_dispatch_dynamic"
    assert any(map(overload(case).has_kernel_for_dispatch_key, (Key.Autograd, Key.CompositeImplicitAutograd)))
    torch.library.opcheck(overload(case), tuple(args), kwargs, test_utils=checks)


@every
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole(case, backend):
    *args, kwargs = case.arguments()
    torch.compiler.reset()
    operator = public(case)
    compiled = torch.compile(lambda args, kwargs: operator(*args, **kwargs), backend=backend, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = compiled(to_npu(args), to_npu(kwargs))
    assert_matches(results, case.naive(*to_double(args), **to_double(kwargs)))


@every
def test_autocast_changes_nothing(case):
    *args, kwargs = case.arguments()
    plain = public(case)(*to_npu(args), **to_npu(kwargs))
    with torch.autocast("npu", torch.bfloat16):
        torch.testing.assert_close(public(case)(*to_npu(args), **to_npu(kwargs)), plain, rtol=0, atol=0)


@every
def test_inputs_are_left_alone_and_the_card_is_kept(case):
    *args, kwargs = given = case.arguments()
    on_card = tree_map_only(torch.Tensor, lambda tensor: tensor.to("npu:1"), given)
    results = public(case)(*on_card[:-1], **on_card[-1])
    assert {str(x.device) for x in tree_leaves(results) if isinstance(x, torch.Tensor)} - {"cpu"} == {"npu:1"}
    if OPERATORS[case.overload].plan:
        for after, before in zip(tree_leaves(on_card), tree_leaves(given), strict=True):
            assert not isinstance(before, torch.Tensor) or torch.equal(after.cpu(), before)
    with pytest.raises(RuntimeError, match="'CPU' backend|Expected an NPU tensor"):
        public(case)(*args, **kwargs)
