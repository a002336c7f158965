"""Compiled and eager code agree on cards, refusals, findings and memory."""

import gc
import json

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import torch_npu
from agreement import findings_of
from helpers import assert_same, dry_run

MIB = 2**20


def on_npu(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape).to(dtype).npu().requires_grad_(grad)


def wide():
    return on_npu(2, dtype=torch.float64)


def unused(x):
    x.expm1()
    return x + 1


def repeated(x):
    first = x.expm1()
    second = x.expm1()
    return first + second


def under_autocast(x):
    with torch.autocast("npu"):
        return F.binary_cross_entropy(x / 2, x)


def under_inference_mode(x):
    with torch.inference_mode():
        return x.double()


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.lgamma(), lambda x: x.digamma(), (x,))


def checkpointed(x):
    return torch.utils.checkpoint.checkpoint(torch.sin, x.lgamma(), use_reentrant=False)


class Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.lgamma()


# The rules that the call meets, its argument, and the call.
CALLS = {
    "a number for a tensor": ("unsigned-kernel", lambda: on_npu(2, dtype=torch.uint64), lambda x: x * 2),
    "in place": ("float64-kernel", wide, lambda x: x.expm1_()),
    "unused": ("float64-kernel", wide, unused),
    "repeated": ("float64-kernel", wide, repeated),
    "a factory": ("unsigned-kernel", wide, lambda x: torch.zeros(2, dtype=torch.uint64, device="npu")),
    "random": ("host-fallback", wide, lambda x: torch.poisson(x) * 0),
    "a mask": ("complex-kernel", lambda: on_npu(2, dtype=torch.complex64), lambda x: x[x.real > 0]),
    "a cast": ("float8-cast", lambda: on_npu(2, dtype=torch.float8_e4m3fn), lambda x: x.float()),
    "a downcast": ("float64-downcast", lambda: on_npu(2), lambda x: x.double()),
    "inference mode": ("float64-downcast", lambda: on_npu(2), under_inference_mode),
    "a composite": ("float64-kernel", wide, lambda x: x.repeat_interleave(2)),
    "matmul": ("documented-rank", lambda: on_npu(*[2] * 7), lambda x: x @ x),
    "the steps of a refused matmul": ("float64-kernel", wide, lambda x: x @ x),
    "matmul as a step": (
        "host-fallback float64-kernel",
        lambda: torch.eye(2, dtype=torch.float64).npu(),
        lambda x: torch.linalg.pinv(x, hermitian=True),
    ),
    "steps after a read": (
        "complex-kernel",
        lambda: on_npu(2),
        lambda x: torch.linspace(x[0], 4, 4, dtype=torch.complex64, device="npu"),
    ),
    "a pooling's indices": (
        "pool-indices",
        lambda: on_npu(1, 2, 2),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    ),
    "a plain pooling": ("", lambda: on_npu(1, 2, 2), lambda x: F.max_pool2d(x, 2)),
    "attention": (
        "sdpa-mask-dtype sdpa-math-path",
        lambda: on_npu(1, 1, 4, 4, dtype=torch.float16),
        lambda x: F.scaled_dot_product_attention(x, x, x, x.float()),
    ),
    "a format": (
        "channels-last",
        lambda: on_npu(2, 2, 2, 2),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ),
    "autocast": ("autocast-bce", lambda: on_npu(2), under_autocast),
    "the host": ("device-mismatch", lambda: on_npu(2), lambda x: x + torch.arange(2)),
    "another card": ("device-mismatch", lambda: on_npu(2), lambda x: x + x.to("npu:1")),
    "a derivative": ("host-fallback", lambda: on_npu(2, grad=True), lambda x: x.lgamma()),
    "a derivative of one's own": ("host-fallback", lambda: on_npu(2, grad=True), lambda x: Derivative.apply(x)),
    "a checkpoint": ("host-fallback", lambda: on_npu(2, grad=True), checkpointed),
    "a formula of torch's": (
        "host-fallback",
        lambda: on_npu(2, 3, grad=True),
        lambda x: F.multi_margin_loss(x, x[:, 0].long()),
    ),
    "branches": ("host-fallback", lambda: on_npu(2), branches),
    "a write to the host": ("device-mismatch", lambda: on_npu(2), lambda x: x.cpu().add_(x).npu()),
    "integers that the CPU refuses": ("", lambda: on_npu(2, dtype=torch.int32), lambda x: torch.histc(x, 4)),
    "halves that the CPU refuses": ("", lambda: on_npu(2, 2, dtype=torch.float16), lambda x: torch.cdist(x, x, 1)),
    "a decomposition": ("", wide, lambda x: F.elu(x)),
    "a write to a view": ("", lambda: on_npu(*[2] * 9), lambda x: (x + 1).mul_(2)),
    "a formula": ("", lambda: on_npu(2, 4), lambda x: torch_npu.npu_rms_norm(x, x[0])[0]),
}
QUICK = ("repeated", "a derivative", "the host")


def decomposing(graph, inputs):
    from torch._decomp import core_aten_decompositions
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.compilers import nop

    return aot_autograd(fw_compiler=nop, decompositions=core_aten_decompositions())(graph, inputs)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[pytest.mark.slow] * (backend == "inductor" and name not in QUICK))
        for name in CALLS
        for backend in ("eager", "aot_eager", decomposing, "inductor")
    ],
)
def test_findings_are_eagers_with_their_lines_and_counts(name, backend):
    rules, make, call = CALLS[name]
    if name == "a derivative of one's own" and torch.__version__ < "2.13":
        pytest.skip("this torch may trace such a backward without its lines")

    def twice(function):
        for _ in range(2):
            if (result := function(make())).requires_grad:
                result.sum().backward()
        return result

    torch._dynamo.reset()
    expected, found = findings_of(twice, call)
    assert {rule for rule, *_ in found} == set(rules.split())
    actual, found_compiled = findings_of(twice, torch.compile(call, backend=backend))
    assert found_compiled == found
    assert actual.device == expected.device
    assert_same(actual, expected.cpu())


@pytest.mark.parametrize(
    "call",
    [lambda x: torch.kron(x, x), lambda x: (x * 2).permute(0, 3, 1, 2)],
    ids=["a composite that asks for sizes", "a result that looks channels-last"],
)
def test_symbolic_shapes_add_no_refusal(call):
    x = torch.randn(2, 3, 4, 5).npu().requires_grad_()
    expected = call(x)
    gradient = torch.randn(expected.shape).npu()
    torch._dynamo.reset()
    actual = torch.compile(call, backend="aot_eager", dynamic=True, fullgraph=True)(x)
    assert actual.is_npu
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, gradient)) for y in (actual, expected)))


def test_a_decomposed_export_casts_as_eager_code_does():
    class Power(torch.nn.Module):
        def forward(self, x):
            return torch.float_power(x, 2.0)

    x = on_npu(2) * 3
    assert_same(torch.export.export(Power(), (x,)).run_decompositions().module()(x), torch.full((2,), 9.0))


def test_a_setting_is_read_at_each_run(monkeypatch):
    compiled = torch.compile(lambda x: x.lgamma(), backend="aot_eager")
    assert_same(compiled(on_npu(2)), torch.zeros(2))
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(RuntimeError, match="CPU fallback is disabled"):
        compiled(on_npu(2))


@pytest.fixture
def compatible_impl():
    yield lambda: torch.npu.use_compatible_impl(True)
    torch.npu.use_compatible_impl(False)


def test_a_switch_is_read_at_each_run(compatible_impl):
    compiled = torch.compile(CALLS["a pooling's indices"][2], backend="aot_eager")
    assert [rule for rule, *_ in findings_of(compiled, on_npu(1, 2, 2))[1]] == ["pool-indices"]
    compatible_impl()
    assert not findings_of(compiled, on_npu(1, 2, 2))[1]


@pytest.mark.slow
def test_a_warm_cache_follows_a_switch_that_chooses_the_steps(compatible_impl):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def rules_met():
        torch._dynamo.reset()
        x = on_npu(1, 1, 2, 512, dtype=torch.float16)
        return [{rule for rule, *_ in findings_of(each, x)[1]} for each in (attend, torch.compile(attend))]

    assert rules_met() == [set()] * 2
    compatible_impl()
    assert rules_met() == [{"sdpa-math-path"}] * 2


JOB = """\
import torch
from torch._dynamo.utils import counters
def step(x):
    x.mul_(2)
    return x.double()
try:
    print(torch.compile(step)(torch.ones(4, dtype=torch.uint64).npu()).dtype)
finally:
    print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_a_warm_cache_changes_no_verdict(tmp_path):
    def run(*flags, status, program=JOB):
        report, env = tmp_path / "report.json", {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
        done = dry_run(program, "--report", report, "--allow", "inductor-needs-triton", *flags, env=env, status=status)
        findings = json.loads(report.read_text())["findings"]
        return done.stdout.split(), [(each["rule"], each["line"], each["count"]) for each in findings]

    both = [("unsigned-kernel", 4, 1), ("float64-downcast", 5, 1)]
    assert run("--keep-going", status=1) == (["torch.float32", "0"], both)
    assert run("--keep-going", status=1) == (["torch.float32", "1"], both)
    assert run(status=1) == (["1"], both[:1])
    assert run("--allow", "unsigned-kernel,float64-downcast", status=0) == (["torch.float64", "0"], [])
    assert run(status=1, program="\n" + JOB)[1] == [("unsigned-kernel", 5, 1)]


def test_results_and_gradients_are_on_eagers_cards():
    def pipeline(x, first, second):
        return ((x @ first).relu().to("npu:1") @ second).relu()

    weights = [torch.ones(8, 8, device=card, requires_grad=True) for card in ("npu:0", "npu:1")]
    actual, expected = (call(on_npu(8, 8), *weights) for call in (torch.compile(pipeline), pipeline))
    gradients = [torch.autograd.grad(result.sum(), weights) for result in (actual, expected)]
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]))
    assert actual.device.index == 1


@pytest.mark.parametrize(
    ("call", "peak"),
    [
        (lambda x: (x @ x.t()) @ x, 4),
        pytest.param(lambda x: (x @ x.t()).sort().values[0] @ x, 16, marks=pytest.mark.slow),
        pytest.param(lambda x: (x.cpu() @ x.cpu().t())[0].npu() @ x, 0, marks=pytest.mark.slow),
    ],
    ids=["a buffer", "a kernel's results", "work on the host"],
)
def test_the_card_is_charged_for_intermediates(call, peak):
    x, compiled = torch.ones(1024, 8, device="npu:1"), torch.compile(call)
    with torch.npu.device(1):
        result, code = run_and_get_code(compiled, x)
        assert code and result.device == x.device
        gc.collect()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        compiled(x)
        assert peak <= (torch.npu.max_memory_allocated() - before) / MIB < peak + 1
        assert torch.npu.memory_allocated() == before
