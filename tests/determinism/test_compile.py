import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from helpers import assert_same
from torch_npu.npu.npugraph_ex import scope

BACKENDS = ["eager", "aot_eager", "inductor", "npu", "npugraph_ex", "npugraphs"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()


@pytest.mark.parametrize("backend", BACKENDS)
def test_forward_and_backward_with_dynamic_shapes(backend):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
    on_npu = copy.deepcopy(model).npu(1)
    compiled = torch.compile(on_npu, backend=backend, dynamic=True, fullgraph=True)
    for rows in (3, 5):
        inputs = torch.randn(rows, 8)
        actual, expected = compiled(inputs.npu(1)), model(inputs)
        actual.sum().backward(), expected.sum().backward()
        assert_same(actual, expected)
        assert_same(on_npu[0].weight.grad, model[0].weight.grad)
    assert actual.device.index == 1 and counters["stats"]["unique_graphs"] == 1


def test_inductor_generates_code_whose_outputs_are_the_cards():
    def function(values, scale, total):
        total.add_(values)
        result = values.sin() * scale + torch.arange(120, device="npu")
        return result, result[1:], result.cpu()

    values, total = torch.randn(120), torch.zeros(120).npu()
    arguments = values.npu(), torch.tensor(2.0), total
    before = torch.npu.memory_allocated()
    (whole, part, host), code = run_and_get_code(torch.compile(function, fullgraph=True), *arguments)
    assert "cpp_fused" in code[0] and torch.npu.memory_allocated() >= before + 512
    assert_same(total, values)
    part.zero_()
    assert_same(whole, F.pad(host[:1], (0, 119)))
    torch.testing.assert_close(host, values.sin() * 2 + torch.arange(120))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_random_operators_draw_from_the_card_also_when_recomputed(backend):
    def function(values):
        return checkpoint(lambda x: F.dropout(x).square(), values, use_reentrant=False)

    def run(call):
        torch.npu.manual_seed(1)
        values = torch.ones(64).npu().requires_grad_()
        result = call(values)
        result.sum().backward()
        return result, values.grad

    host_state = torch.get_rng_state()
    torch.testing.assert_close(run(torch.compile(function, backend=backend, fullgraph=True)), run(function))
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.slow
def test_convolutions_and_constants():
    def function(model, values):
        return model(values) + torch.tensor([1.0, 2, 3, 4], device=values.device)

    model, values = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 4, 3)), torch.randn(2, 3, 8, 8)
    on_npu = copy.deepcopy(model).npu()
    actual, expected = torch.compile(function, fullgraph=True)(on_npu, values.npu()), function(model, values)
    actual.sum().backward(), expected.sum().backward()
    assert_same(actual, expected)
    assert_same(on_npu[0].weight.grad, model[0].weight.grad, rtol=1e-4, atol=1e-4)


def test_a_custom_operator_sees_the_device_and_may_lay_out_its_result_freely():
    @torch.library.custom_op("drynpu_tests::doubled", mutates_args=())
    def doubled(values: torch.Tensor) -> torch.Tensor:
        assert values.is_npu
        return (values * 2).t().contiguous().t()

    doubled.register_fake(lambda values: values.new_empty(values.shape))
    values = torch.randn(3, 4)
    assert_same(torch.compile(lambda x: doubled(x + 1) + 1, fullgraph=True)(values.npu()), values * 2 + 3)


def test_autocast_and_runtime_calls_do_not_break_the_graph():
    def function(values):
        with torch.autocast("npu", torch.bfloat16):
            result = values @ values
        return result * torch.npu.device_count() if torch.npu.is_available() and values.is_npu else None

    values = torch.randn(4, 4).npu()
    assert_same(torch.compile(function, fullgraph=True)(values), function(values).cpu())


def test_flex_attention_runs_and_is_guarded(level):
    from torch.nn.attention.flex_attention import flex_attention

    query = torch.randn(1, 2, 16, 16)
    for number in (1, 2, 1, 2):
        level(number)
        assert_same(flex_attention(*[query.npu()] * 3), F.scaled_dot_product_attention(query, query, query))
    assert counters["stats"]["unique_graphs"] == 2
    with pytest.warns(UserWarning, match="runs op by op"):
        compiled = torch.compile(flex_attention)(*[query.npu()] * 3)
    assert_same(compiled, F.scaled_dot_product_attention(query, query, query))


@pytest.mark.slow
def test_the_examples_model_has_no_more_graph_breaks_than_on_the_cpu():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    model, graphs = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)), {}
    for device in ("cpu", "npu"):
        torch._dynamo.reset(), counters.clear()
        tokens = torch.arange(8, device=device).view(2, 4)
        loss = torch.compile(model.to(device), backend="eager")(input_ids=tokens, labels=tokens).loss
        graphs[loss.device.type] = counters["stats"]["unique_graphs"], counters["graph_break"].total()
    assert graphs["npu"] <= graphs["cpu"]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_level_3_holds_in_compiled_code(dtype, level):
    layer = torch.nn.TransformerEncoderLayer(40, 2, 99, 0.0, F.silu, batch_first=True).to("npu", dtype)
    convolution = torch.nn.Conv1d(7, 7, 3, padding=1).to("npu", dtype)

    def function(values):
        return (layer(convolution(values)) * 0.3 + 1).softmax(1).mul(values).sum(-1).sigmoid()

    level(3)
    batch, compiled = torch.randn(5, 7, 40).to("npu", dtype), torch.compile(function, fullgraph=True)
    with torch.no_grad():
        alone = compiled(batch[-1:].clone())
        torch.set_num_threads(3)
        assert_same(compiled(batch)[-1:], alone.cpu(), rtol=0, atol=0)
        assert_same(alone, function(batch)[-1:].cpu())


def products_by_level(left, right):
    results = []
    for number in (0, 3):
        with scope.deterministic(number):
            results.append(left @ right)
    assert not torch.equal(*results)
    return results


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize(("outside", "inside"), [(0, 3), (3, 0)])
def test_a_scope_governs_just_its_own_operators(backend, outside, inside, level):
    def function(left, right):
        before = left @ right
        with scope.deterministic(inside), scope.limit_core_num(2, 4):
            within, seen = left @ right, torch.npu._get_deterministic_level()
        return before, within, left @ right, seen

    left, right = torch.randn(3, 1000).npu().requires_grad_(), torch.randn(9, 1000).npu().t()
    expected = dict(zip((0, 3), products_by_level(left, right), strict=True))
    level(outside)
    *products, seen = torch.compile(function, backend=backend, fullgraph=True)(left, right)
    torch.testing.assert_close(products, [expected[outside], expected[inside], expected[outside]], rtol=0, atol=0)
    assert (seen, torch.npu._get_deterministic_level()) == (inside, outside)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_error_in_a_compiled_scope_restores_the_level(backend):
    def function(values, places):
        with scope.deterministic(3):
            return values[places].exp()

    with pytest.raises(IndexError):
        torch.compile(function, backend=backend, fullgraph=True)(torch.ones(2).npu(), torch.tensor([5]).npu())
    assert torch.npu._get_deterministic_level() == 0


def test_a_graph_break_inside_a_scope():
    def function(left, right):
        with scope.deterministic(3):
            first = left @ right
            torch._dynamo.graph_break()
            return first, left @ right

    left, right = torch.randn(3, 1000).npu(), torch.randn(9, 1000).npu().t()
    expected = products_by_level(left, right)[1]
    torch.testing.assert_close(
        torch.compile(function, backend="aot_eager")(left, right), (expected,) * 2, rtol=0, atol=0
    )
    assert torch.npu._get_deterministic_level() == 0


@pytest.mark.parametrize(
    ("backend", "runs_at"), [("inductor", "forward"), ("aot_eager", "backward"), (None, "backward")]
)
@pytest.mark.parametrize(("forward", "backward"), [(1, 3), (3, 1)])
def test_the_level_of_a_backward_pass(backend, runs_at, forward, backward, level):
    left, right, upstream = (
        torch.randn(3, 9).npu().requires_grad_(),
        torch.randn(9, 1000).npu(),
        torch.randn(3, 1000).npu(),
    )
    expected = dict(zip((1, 3), products_by_level(upstream, right.t()), strict=True))
    level(forward)
    result = (torch.compile(lambda a, b: a @ b, backend=backend) if backend else torch.mm)(left, right)
    level(backward)
    result.backward(upstream)
    assert_same(left.grad, expected[forward if runs_at == "forward" else backward].cpu(), rtol=0, atol=0)
