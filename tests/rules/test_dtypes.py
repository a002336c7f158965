"""The dtypes and host fallbacks that the vendor's runs, its wheel and public reports give."""

import pytest
import torch
import torch.nn.functional as F

from agreement import findings_of
from drynpu import core
from drynpu.ascend import observed
from drynpu.ascend.profile import ANY
from drynpu.ascend.rules import RULES
from dtype_samples import OPINFOS, refusal_of
from helpers import assert_same
from sweeps import sampled

SEEN = {name: seen for name, seen in observed.of_opinfos().items() if name in OPINFOS}
IS_REFERENCE_TORCH = torch.__version__.startswith("2.13.")  # its OpInfos were traced


def ones(dtype, *shape):
    return torch.ones(shape or (2, 2), dtype=dtype).npu()


def rules_of(call, *args):
    return {rule for rule, _, _ in findings_of(call, *args)[1]}


@pytest.mark.parametrize(
    ("rule", "phrase", "dtype", "call"),
    [
        ("float64-kernel", "aclnnMatmul failed.*DT_DOUBLE", torch.float64, lambda x: x @ x),
        ("float64-kernel", "DT_DOUBLE", torch.float64, lambda x: F.linear(x, x, x[0])),
        ("integer-kernel", "aclnnMaxDim failed.*DT_INT32", torch.int32, lambda x: x.max(0)),
        ("integer-kernel", "DT_INT16", torch.int16, lambda x: -x),
        ("integer-kernel", "aclnnNeg", torch.int16, lambda x: x.neg_()),
        ("integer-kernel", "DT_INT16", torch.int16, lambda x: torch.neg(x, out=x)),
        ("integer-kernel", "DT_INT8", torch.int8, lambda x: torch.arange(2, dtype=x.dtype, device=x.device)),
        ("integer-kernel", "DT_INT8", torch.int8, lambda x: F.linear(x.half(), x)),
        ("bool-kernel", "DT_BOOL", torch.bool, lambda x: x.cumprod(0)),
        ("half-kernel", "DT_BFLOAT16", torch.bfloat16, torch.var_mean),
        ("complex-kernel", "DT_COMPLEX128", torch.complex128, torch.abs),
        ("unsigned-kernel", "DT_UINT64", torch.uint64, lambda x: torch.cat([x, x])),
        ("float8-kernel", "aclnnInplaceZero", torch.float32, lambda x: torch.zeros_like(x, dtype=torch.float8_e5m2)),
        ("mask-dtype", "DT_BOOL but found DT_FLOAT", torch.float32, lambda x: x.masked_fill(x, 0)),
        ("mixed-dtypes", "same dtype", torch.bfloat16, lambda x: F.layer_norm(x.float(), [2], x[0], x[0])),
    ],
)
def test_a_refusal_has_the_cards_phrase(rule, phrase, dtype, call):
    with pytest.raises(RuntimeError, match=f"(?s){phrase}.*{rule}"):
        call(ones(dtype))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        pytest.param(torch.int32, torch.max, id="another overload"),
        pytest.param(
            torch.complex64, lambda x: torch.cat([x.abs(), x]).index_select(0, x.real[0].long()), id="an old note"
        ),
        pytest.param(torch.int16, lambda x: x % x.float(), id="promoted by a tensor"),
        pytest.param(torch.float64, lambda x: torch.logaddexp(x.float(), x[0, 0]), id="a scalar that does not promote"),
        pytest.param(torch.bool, lambda x: x.cumprod(0, dtype=torch.float32), id="promoted by dtype"),
        pytest.param(torch.complex128, lambda x: torch.stack([x, x]), id="one kernel on the card"),
        pytest.param(torch.uint8, lambda x: x % 16, id="a kernel for numbers"),
        pytest.param(torch.bfloat16, lambda x: F.layer_norm(x, [2], x[0].float(), x[0].float()), id="a float32 weight"),
        pytest.param(torch.float32, lambda x: torch._weight_norm(x, x[:, :1]), id="a step that would fall back"),
        pytest.param(torch.float32, lambda x: torch.linalg.cholesky(x + x.tril().triu()), id="another such step"),
    ],
)
def test_the_neighbours_of_a_row_run(dtype, call, backend):
    torch._dynamo.reset()
    result, found = findings_of(torch.compile(call, backend=backend) if backend else call, ones(dtype))
    assert not found
    assert_same(result, call(ones(dtype).cpu()))


def test_a_remembered_verdict_tells_one_host_scalar_from_another():
    mask = ones(torch.bool)
    for _ in range(2):
        assert torch.ops.aten.clamp_max.Tensor(mask, torch.tensor(1)).is_npu
        with pytest.raises(RuntimeError, match="DT_BOOL"):
            torch.ops.aten.clamp_max.Tensor(mask, torch.tensor(True))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_runs_refuse_no_gradient(backend):
    def function(x):
        return x.addr(x[0], x[1]).sum()  # its gradient takes mv, which refuses float64 in a forward pass

    on_cpu = torch.rand(2, 2, dtype=torch.float64, requires_grad=True)
    on_card = on_cpu.detach().npu().requires_grad_()
    torch._dynamo.reset()
    (torch.compile(function, backend=backend) if backend else function)(on_card).backward()
    function(on_cpu).backward()
    assert_same(on_card.grad, on_cpu.grad)


@pytest.mark.parametrize(
    ("falls_back", "call"),
    [
        (True, lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)),
        (True, lambda x: torch._assert_async(x[0, 0])),
        (True, lambda x: torch.cholesky_solve(x, x)),
        (True, lambda x: torch.nn.TransformerEncoderLayer(2, 2, 4, batch_first=True).npu().eval()(x[None])),
        (True, lambda x: step(torch.optim.AdamW, x, lr=x[0, 0] / 10)),
        (False, lambda x: step(torch.optim.AdamW, x)),
        (False, lambda x: step(torch.optim.Adam, x)),
    ],
)
def test_host_fallbacks_go_by_overload(falls_back, call):
    with torch.no_grad():
        assert rules_of(call, ones(torch.float32)) == ({"host-fallback"} if falls_back else set())


def step(kind, x, **options):
    weight = torch.nn.Parameter(x.clone())
    weight.grad = x.clone()
    kind([weight], fused=True, **options).step()


def test_no_row_contradicts_the_runs():
    rows = [row for rows in core.profile().rows.values() for row in rows if row.effect in RULES]
    about_the_data = (row for row in rows if row.argument in (ANY, "self", "tensors"))
    assert [row for row in about_the_data if {*row.dtypes} & {*observed.of_overload(row.operator).accepted}] == []


@pytest.mark.sweep
@pytest.mark.skipif(not IS_REFERENCE_TORCH, reason="OpInfo's samples differ between releases")
@pytest.mark.parametrize("name", sampled(SEEN, 12, always=["max.reduction_with_dim"]))
def test_opinfos_samples_fare_as_on_the_card(name):
    seen = SEEN[name]
    assert [dtype for dtype in seen.refused if not refusal_of(name, dtype)] == []
    assert [dtype for dtype in seen.accepted if refusal_of(name, dtype, samples=4)] == []
