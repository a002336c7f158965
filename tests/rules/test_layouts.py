"""A view works here exactly where it works on the card, whose kernels make contiguous results."""

import sys

import pytest
import torch
import torch.nn.functional as F

from agreement import findings_of
from helpers import assert_same, dry_run

BACKENDS = [None, "aot_eager", "inductor"]


def transposed():
    return torch.arange(12.0).view(3, 4).npu().t()


def under(backend, function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options) if backend else function


def attention(x):
    heads = x.expand(2, 4, 4, 3).repeat(1, 1, 1, 4)[:, :3].transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


CONTIGUOUS = [
    *(lambda x: x * 2, lambda x: 2 - x, lambda x: x[0] + x, torch.neg, torch.exp, torch.abs, F.silu, torch.ones_like),
    *(lambda x: x > 1, lambda x: x.sort().values, lambda x: torch.linalg.qr(x).Q.abs(), attention),
    lambda x: x.int() * 0.5,
    lambda x: x[None, None].clone(memory_format=torch.channels_last),
    lambda x: torch.where(x > 3, x, 0),
]
KEEPING = [torch.clone, torch.zeros_like, torch.Tensor.half, torch.lgamma, lambda x: x.clone().mul_(2)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_results_have_the_cards_layout(backend):
    def calls(x):
        results = [call(x) for call in (*CONTIGUOUS, *KEEPING)]
        return results, [y.view(-1) for y in results[: len(CONTIGUOUS)]], [y.t().view(-1) for y in results[-5:]]

    results, *_ = under(backend, calls)(transposed())
    assert [x.is_contiguous() for x in results] == [True] * len(CONTIGUOUS) + [False] * len(KEEPING)
    for result, call in zip(results, (*CONTIGUOUS, *KEEPING), strict=True):
        assert_same(result, call(transposed().cpu()))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_strides_that_a_graph_relies_on_hold_with_symbolic_sizes_and_in_backward(backend):
    def loss(x):
        return (x * x).as_strided((5,), (1,)).sum() + F.silu(x).view(-1)[:5].sum()

    compiled, eager = (transposed().requires_grad_() for _ in range(2))
    under(backend, loss, dynamic=True)(compiled).backward()
    loss(eager).backward()
    assert_same(compiled.grad, eager.grad.cpu())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_writing_through_a_transposed_view_leaves_its_base_as_it_lay(backend):
    def write(x, y):
        base = x * 1
        base.t().mul_(2).add_(1)
        torch._foreach_mul_([y], 2)
        return base.view(-1), y.t().view(-1)

    for actual, expected in zip(*(f(transposed(), transposed()) for f in (under(backend, write), write)), strict=True):
        assert_same(actual, expected.cpu())


def test_an_out_keeps_its_strides_unless_it_is_resized():
    assert torch.exp(transposed(), out=torch.empty(0).npu()).is_contiguous()
    assert torch.exp(transposed(), out=transposed()).stride() == (1, 4)


RELYING = {
    "product": lambda x: (x * 2).t().view(-1),
    "later steps": lambda x: (x.exp() + 1).half().t().view(-1),
    "attention": lambda x: attention(x).transpose(1, 2).view(2, 3, -1),
}


@pytest.mark.parametrize("backend", ["", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RELYING)
def test_a_view_that_relies_on_the_cpus_strides_names_the_rule(name, backend):
    with pytest.raises(RuntimeError, match=r"(?s)view size is not compatible.*\[contiguous-result\]"):
        under(backend, RELYING[name])(transposed())
    result, found = findings_of(under(backend, RELYING[name]), transposed())
    assert [(rule, count) for (rule, _, _), count in found.items()] == [("contiguous-result", 1)]
    assert_same(result, RELYING[name](transposed().cpu()))


@pytest.mark.parametrize(
    "call", [lambda x: x.view(-1), lambda x: (x * 2)[:, :2].view(-1), lambda x: (x @ x.t()).t().view(-1)]
)
def test_a_view_that_fails_anywhere_is_no_finding(call):
    with pytest.raises(RuntimeError, match=r"Use .reshape\(...\) instead.$"):
        call(transposed())


def test_allowing_the_rule_gives_the_cpus_strides_back():
    program = """
        import torch
        def call(x):
            return (x.t() * 2).exp().t().view(-1)
        for form in (call, torch.compile(call, backend="aot_eager")):
            print(form(torch.ones(3, 4).npu()).device)
    """
    assert dry_run(program, "--allow", "contiguous-result").stdout.split() == ["npu:0"] * 2


def loop_over(carry, body):
    return torch.while_loop(lambda n, _: n < 3, lambda n, c: (n + 1, body(c)), (carry.new_zeros(()), carry))[1]


CONTROL_FLOW = {
    "a carry": lambda w: loop_over(w, torch.sin),
    "a loop's gradient": lambda w: loop_over(w.new_ones(3, 4), lambda c: (c + w.new_ones(3, 5) @ w).sin()),
    "branches": lambda w: torch.cond(w.sum() > -99, lambda w: w * 2, lambda w: w.clone(), (w,)),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CONTROL_FLOW)
@torch._dynamo.config.patch(capture_scalar_outputs=True)  # which a loop's backward needs in torch 2.9
def test_control_flow_takes_a_permuted_tensor(name, backend):
    def run(device, backend):
        torch._dynamo.reset()
        w = torch.linspace(-1, 1, 20).view(4, 5).to(device).t().requires_grad_(trains)
        result = torch.compile(CONTROL_FLOW[name], backend=backend, fullgraph=True)(w)
        return result.detach(), *(torch.autograd.grad(result.square().sum(), w) if trains else ())

    trains = hasattr(sys.modules["torch._higher_order_ops.while_loop"], "WhileLoopAutogradOp")
    for actual, expected in zip(run("npu", backend), run("cpu", "aot_eager"), strict=True):
        assert_same(actual, expected)
