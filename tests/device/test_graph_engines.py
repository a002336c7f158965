"""`torchair` and `npugraph_ex` compile through our backend."""

import pytest
import torch
from torchair.configs.compiler_config import CompilerConfig

import npugraph_ex
import torch_npu
import torchair
from drynpu.compile import replacements
from helpers import assert_same, dry_run

both = pytest.mark.parametrize("package", [torchair, npugraph_ex], ids=["torchair", "npugraph_ex"])
X = torch.linspace(-1, 1, 6).view(2, 3)


@pytest.fixture(autouse=True)
def fresh():
    yield
    replacements._patterns.clear()
    torch.compiler.reset()


def compiled(function, package, **options):
    return torch.compile(function, backend=package.get_npu_backend(**options), fullgraph=True)


@pytest.mark.slow
def test_the_documented_program_runs_and_is_told_what_is_not_modelled():
    done = dry_run("""
        import functorch.compile  # before Dynamo, which it imports halfway through
        import torch, torch_npu, torchair as tng
        from torchair.core.utils import logger
        from torchair.ge_concrete_graph import ge_apis
        from torch_npu.dynamo.torchair.configs.compiler_config import CompilerConfig
        assert torch_npu.dynamo.torchair is tng and CompilerConfig is tng.CompilerConfig
        for function in (torch.neg, torch.abs):
            print(torch.compile(function, backend=tng.get_npu_backend())(-torch.ones(1).npu()))
    """)
    assert done.stdout == "tensor([1.], device='npu:0')\n" * 2
    assert done.stderr.count("graph engine's own limits are not modelled") == 1


@both
def test_values_gradients_and_scopes(package):
    def model(x):
        with package.scope.limit_core_num(4, 8), torchair.scope.npu_stream_switch("side"):
            return torch_npu.npu_rms_norm(torchair.scope.npu_wait_tensor(x, x), x[0])[0].sin()

    x, on_host = X.npu().requires_grad_(), X.clone().requires_grad_()
    expected = torch.nn.functional.rms_norm(on_host, [3], on_host[0], 1e-6).sin()
    gradient = torch.autograd.grad(expected.sum(), on_host)[0]
    for function in (compiled(model, package), package.inference.cache_compile(model)):
        assert_same(result := function(x), expected)
        assert_same(torch.autograd.grad(result.sum(), x)[0], gradient)


@both
def test_custom_passes_and_decompositions_take_effect(package):
    def sin_to_cos(graph_module, inputs, config):
        for node in graph_module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    config = package.CompilerConfig()
    config.post_grad_custom_post_pass = sin_to_cos
    tan_to_sin = {torch.ops.aten.tan.default: torch.sin}
    function = compiled(lambda x: x.tan(), package, compiler_config=config, custom_decompositions=tan_to_sin)
    assert_same(function(X.npu()), X.cos())


def test_a_replacement_takes_effect():
    def search(x):
        return x.sin().exp()

    def replace(x):
        return x + 1

    torch.npu.npugraph_ex.register_replacement(search, replace, [X.npu()])
    for enabled, expected in ((True, replace), (False, search)):
        function = torch.compile(search, backend="npugraph_ex", options={"pattern_fusion_pass": enabled})
        assert_same(function(X.npu()), expected(X))


def test_a_misspelt_option_is_refused():
    config = CompilerConfig()
    config.mode, config.debug.graph_dump.type, config.experimental_config.frozen_parameter = (
        "reduce-overhead",
        "py",
        True,
    )
    assert config.mode.value == "reduce-overhead" and config.experimental_config.frozen_parameter
    with pytest.raises(ValueError, match="no option frozen_parameters"):
        config.experimental_config.frozen_parameters = True
    with pytest.raises(ValueError, match="not in optional list"):
        config.mode = "fastest"
    with pytest.raises(Exception, match="Invalid option 'clone_inputs'"):
        torch.compile(lambda x: -x, backend="npugraph_ex", options={"clone_inputs": False})(X.npu())


def test_what_is_missing_says_so():
    with pytest.raises(AttributeError, match=r"torchair\.dynamo_export is not implemented in drynpu"):
        _ = torchair.dynamo_export
    assert not hasattr(npugraph_ex.scope, "super_kernel")


def test_the_vendors_options_of_inductor_are_known():
    torch.compile(torch.neg, options={"enable_shape_handling": False, "shape_handling_configs": []})
    with pytest.warns(UserWarning, match="no input is padded"):
        assert_same(torch.compile(lambda x: x @ x.T, options={"enable_shape_handling": True})(X.npu()), X @ X.T)
    assert torch.compiler.npugraph_mark_step_begin() is None
