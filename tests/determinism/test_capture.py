"""A scope holds through every higher-order operator and way to capture, or is refused by name."""

import warnings

import pytest
import torch
from torch._higher_order_ops.map import map as map_over
from torch._higher_order_ops.scan import scan
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from helpers import assert_same
from torch_npu.npu.npugraph_ex import scope

pytestmark = pytest.mark.filterwarnings("ignore:.*op by op", "ignore:The deterministic level", "ignore:flex_attention")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture
def inputs():
    return torch.randn(3, 1000).npu(), torch.randn(16, 1000).npu().t()


def product(x, w):
    return x @ w


def in_scope(function, level=3):
    def scoped(*args):
        with scope.deterministic(level):
            return function(*args)

    return scoped


def same_bits(actual, expected):
    assert_same(actual.detach(), expected.detach().cpu(), rtol=0, atol=0)


@torch.library.custom_op("drynpu_tests::product", mutates_args=())
def custom_product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


@torch.library.custom_op("drynpu_tests::product_into", mutates_args=["out"])
def product_into(x: torch.Tensor, w: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x @ w)


custom_product.register_fake(lambda x, w: x.new_empty(x.size(0), w.size(1)))


def writing(x, w):
    product_into(x, w, out := x.new_empty(3, 16))
    return out


def looping(body):
    return lambda x, w: torch.while_loop(
        lambda step, _: step < 1, lambda step, _: (step + 1, body(x, w)), (x.new_zeros(()), x.new_zeros(3, 16))
    )[1]


def as_function(body):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return body(x, w)

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0].t(), None

    return lambda x, w: Function.apply(x, w)


# Each makes a function that computes `body` through a higher-order operator.
AROUND = {
    "nothing": lambda body: body,
    "cond": lambda body: lambda x, w: torch.cond(x.isfinite().all(), body, lambda x, w: x[:, :16] * 2, (x, w)),
    "while_loop": looping,
    "scan": lambda body: lambda x, w: scan(lambda s, x: (s + 1, body(x, w)), x.new_zeros(1), x[None])[1][0],
    "map": lambda body: lambda x, w: map_over(body, x[None], w)[0],
    "checkpoint": lambda body: lambda x, w: checkpoint(body, x, w, use_reentrant=False),
    "autograd.Function": as_function,
    "vmap": lambda body: lambda x, w: torch.vmap(body, (0, None))(x[None], w)[0],
    **({"region": torch.compiler.nested_compile_region} if hasattr(torch.compiler, "nested_compile_region") else {}),
}
CAPTURES = {
    "no capture": lambda function, inputs: function,
    "make_fx": lambda function, inputs: make_fx(function)(*inputs),
    **{
        backend: lambda function, inputs, backend=backend: torch.compile(function, backend=backend, fullgraph=True)
        for backend in ("eager", "npugraph_ex", "inductor")
    },
}
QUICK = [("cond", "npugraph_ex"), ("cond", "inductor"), ("checkpoint", "npugraph_ex"), ("map", "make_fx")]


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    ("operator", "capture"),
    [
        pytest.param(operator, capture, marks=[pytest.mark.slow] * ((operator, capture) not in QUICK))
        for operator in AROUND
        for capture in CAPTURES
    ],
)
def test_a_scope_holds_around_and_inside(operator, capture, is_inside, trains, inputs):
    def run(function, device="npu"):
        x, w = (value.detach().to(device) for value in inputs)
        result = CAPTURES[capture](function, (x.requires_grad_(trains), w))(x, w)
        return result, trains and torch.autograd.grad(result.sum(), x)[0]

    expected = in_scope(product)(*inputs)
    assert not torch.equal(expected, product(*inputs))
    try:
        actual, gradient = run(
            AROUND[operator](in_scope(product)) if is_inside else in_scope(AROUND[operator](product))
        )
    except Exception:
        try:
            run(AROUND[operator](product), "cpu")
        except Exception as error:
            pytest.skip(f"torch cannot do this: {type(error).__name__}")
        raise
    same_bits(actual, expected)
    assert torch.npu._get_deterministic_level() == 0
    if trains:
        assert_same(gradient, inputs[1].sum(1).expand(3, -1).cpu(), atol=1e-4, rtol=1e-4)


def attend(x, w):
    keys = w.t()[None, None, :, :512].contiguous()
    return flex_attention(x[None, None, :, :512].contiguous() / 16, keys, keys)


@pytest.mark.parametrize("capture", ["make_fx", "npugraph_ex", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [custom_product, writing, attend, lambda x, w: x[:, :16].clone().addmm_(x, w)])
def test_a_scope_holds_for_other_operators_than_torchs_plain_ones(function, capture, inputs):
    expected = in_scope(function)(*inputs)
    assert not torch.equal(expected, function(*inputs))
    same_bits(CAPTURES[capture](in_scope(function), inputs)(*inputs), expected)


@pytest.mark.skipif("region" not in AROUND, reason="this torch has no nested_compile_region")
def test_a_region_runs_at_the_level_of_each_call(inputs):
    region = AROUND["region"](product)

    def function(x, w):
        return region(x, w), in_scope(region)(x, w), region(x, w)

    results = torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs)
    for result, level in zip(results, (0, 3, 0), strict=True):
        same_bits(result, in_scope(product, level)(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_at_the_level_of_its_forward(reentrant, inputs):
    def gradient(function):
        x = inputs[0].clone().requires_grad_()
        in_scope(function)(x).sum().backward()
        return x.grad

    def body(x):
        return (x @ inputs[1]).sin()

    same_bits(gradient(lambda x: checkpoint(body, x, use_reentrant=reentrant)), gradient(body))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_scopes_level_may_be_a_variable(backend, dynamic, inputs):
    def function(x, w, level):
        with scope.deterministic(level):
            return x @ w, torch.npu._get_deterministic_level()

    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    for level in (0, 3, 2, 0, 1):
        result, seen = compiled(*inputs, level)
        same_bits(result, function(*inputs, level)[0])
        assert seen == level


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_may_set_the_level(backend, inputs):
    def function(x, w, level):
        before = x @ w
        torch.npu.set_deterministic_level(level)
        within, seen = x @ w, torch.npu._get_deterministic_level()
        torch.npu.set_deterministic_level(0)
        return before, within, seen

    compiled = torch.compile(function, backend=backend)
    for level in (3, 1, 2, 3):
        before, within, seen = compiled(*inputs, level)
        same_bits(before, product(*inputs))
        same_bits(within, in_scope(product, level)(*inputs))
        assert (seen, torch.npu._get_deterministic_level()) == (level, 0)


class Scoped(torch.nn.Module):
    def forward(self, x, w):
        with scope.deterministic(3):
            return x @ w


class Setting(torch.nn.Module):
    def forward(self, x, w):
        torch.npu.set_deterministic_level(3)
        return x @ w


class Plain(torch.nn.Module):
    def forward(self, x, w):
        return x @ w


WITHOUT_LEVELS = {
    "export": lambda module, inputs: torch.export.export(module, inputs, strict=False).module(),
    "strict export": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    "jit.trace": torch.jit.trace,
    "jit.script": lambda module, inputs: torch.jit.script(module),
    "symbolic_trace": lambda module, inputs: torch.fx.symbolic_trace(module),
}


@pytest.mark.parametrize("capture", WITHOUT_LEVELS)
def test_a_graph_with_no_place_for_a_level_refuses_one_and_runs_at_its_callers(capture, inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module, name in ((Scoped(), "scope.deterministic"), (Setting(), "set_deterministic_level")):
            with pytest.raises(RuntimeError, match=name):
                WITHOUT_LEVELS[capture](module, inputs)
            assert torch.npu._get_deterministic_level() == 0
        captured = in_scope(WITHOUT_LEVELS[capture])(Plain(), inputs)
    for level in (0, 3):
        same_bits(in_scope(captured, level)(*inputs), in_scope(product, level)(*inputs))


def test_make_fx_refuses_the_setter(inputs):
    with pytest.raises(NotImplementedError, match="make_fx cannot keep a call of set_deterministic_level"):
        make_fx(Setting())(*inputs)


def test_a_replay_keeps_a_scope(inputs):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = Scoped()(*inputs)
    graph.replay()
    same_bits(result, Scoped()(*inputs))
