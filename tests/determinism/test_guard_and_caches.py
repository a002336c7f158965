"""Each check also runs with the guard or the key taken out, and then has to find the leak."""

import json

import pytest
import torch
from torch._dynamo.utils import counters

from drynpu.determinism import guard
from helpers import dry_run
from torch_npu._inductor.deterministic_cache import patch_npu_deterministic_level_cache_keys
from torch_npu.dynamo._deterministic_guard import install_npu_deterministic_level_guard

HAS_GUARD_FILTERS = hasattr(torch.compiler, "skip_guard_on_globals_unsafe")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    counters.clear()


@pytest.fixture(params=[True, False], ids=["guarded", "guard taken out"])
def guarded(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(guard, "add_level_guard", lambda guards: None)
    return request.param


def increment(values):
    return values + 1


def graphs_after(call, level, numbers=(1, 2, 1, 2)):
    for number in numbers:
        level(number)
        assert call(torch.ones(2, device="npu")).is_npu
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"options": {"npu_backend": "ascendc"}},
        pytest.param(
            {"options": {"guard_filter_fn": lambda guards: [False] * len(guards)}},
            marks=pytest.mark.skipif(not HAS_GUARD_FILTERS, reason="this torch has no guard_filter_fn"),
        ),
        {"backend": lambda graph, inputs: graph.forward},
        *({"backend": name} for name in ("eager", "aot_eager", "npu", "npugraph_ex", "npugraphs")),
    ],
)
def test_two_levels_compile_twice(settings, guarded, level):
    assert graphs_after(torch.compile(increment, **settings), level) == (2 if guarded else 1)


def test_the_backend_can_come_from_the_environment(level, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", "ascendc")
    assert graphs_after(torch.compile(increment), level) == 2


def test_flex_attention(guarded, level):
    from torch.nn.attention.flex_attention import flex_attention

    assert graphs_after(lambda x: flex_attention(*[x.new_ones(1, 1, 16, 16)] * 3), level) == (2 if guarded else 1)


@pytest.mark.skipif(not hasattr(torch.compiler, "load_compiled_function"), reason="this torch has no aot_compile")
def test_aot_compile_keeps_the_guard(guarded, level, tmp_path):
    values = torch.ones(2, device="npu")
    level(1)
    with torch._dynamo.config.patch(enable_aot_compile=True):  # off by default in torch 2.9
        compiled = torch.compile(increment, fullgraph=True).aot_compile(((values,), {}))
    compiled.save_compiled_function(str(tmp_path / "f"))
    level(2)
    with open(tmp_path / "f", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    assert loaded.guard_check(values) != guarded
    level(1)
    assert torch.equal(loaded(values), values + 1)


def test_the_guard_is_kept_when_others_are_skipped(level):
    compiled = torch.compile(increment, backend="eager")
    graphs_after(compiled, level, [1])
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True), pytest.raises(RuntimeError, match="Recompilation"):
        graphs_after(compiled, level, [2])


def test_each_level_has_its_own_recompile_limit(level):
    compiled = torch.compile(increment, backend="eager", dynamic=False, fullgraph=True)
    for number in range(4):
        level(number)
        for length in range(2, 7):
            compiled(torch.ones(length, device="npu"))
    assert counters["stats"]["unique_graphs"] == 20


def test_the_vendors_entry_points(level):
    from torch._inductor.codecache import FxGraphHashDetails

    answers = []

    def backend(graph, inputs):
        answers.append(install_npu_deterministic_level_guard())
        return graph.forward

    assert graphs_after(torch.compile(increment, backend=backend), level) == 2
    assert answers == [True, True] and install_npu_deterministic_level_guard() is False
    collect = FxGraphHashDetails.__init__
    patch_npu_deterministic_level_cache_keys()
    assert FxGraphHashDetails.__init__ is collect
    assert FxGraphHashDetails(None, [], {}, []).npu_deterministic_level == 2


STEPS = """
import json, os, torch
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphHashDetails
if os.environ["KEYED"] == "False":
    FxGraphHashDetails.__init__ = FxGraphHashDetails.__init__.__wrapped__
torch._functorch.config.enable_autograd_cache = os.environ["AUTOGRAD_CACHE"] == "True"
function = torch.compile(lambda x: x * x, options={"npu_backend": "ascendc"})
for forward, backward in json.loads(os.environ["STEPS"]):
    counters.clear()
    values = torch.full((4,), 3.0, device="npu", requires_grad=True)
    torch.npu.set_deterministic_level(forward)
    result = function(values).sum()
    torch.npu.set_deterministic_level(backward)
    result.backward()
    assert values.grad.is_npu and values.grad.tolist() == [6] * 4
    print(counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.parametrize("keyed", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["keyed", "key taken out"])
def test_disk_caches_hit_within_a_level_and_never_across(keyed, tmp_path):
    def hits(steps, autograd_cache=True):
        env = {"KEYED": keyed, "STEPS": json.dumps(steps), "AUTOGRAD_CACHE": autograd_cache, "TORCH_LOGS": "recompiles"}
        done = dry_run(STEPS, env={**env, "TORCHINDUCTOR_CACHE_DIR": tmp_path})
        assert len(steps) == 1 or f"_get_deterministic_level() == {steps[0][0]}" in done.stderr
        return [tuple(map(int, line.split())) for line in done.stdout.splitlines()]

    # Level 1's backward is compiled late, at level 2.
    assert hits([(1, 2)]) == [(0, 0)]
    if keyed:
        assert hits([(1, 1), (2, 2), (3, 3)]) == [(2, 1), (0, 0), (0, 0)]
        assert hits([(1, 1), (3, 3)], autograd_cache=False) == [(2, 0), (2, 0)]
    else:
        assert hits([(2, 2)], autograd_cache=False) == [(2, 0)]
