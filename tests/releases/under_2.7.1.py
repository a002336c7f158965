"""Run by test_releases.py with --drynpu-torch-npu 2.7.1, the line that lacks most. The facts are from its wheel."""

import importlib.util
import inspect
import os
import pkgutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import torch_npu
from drynpu import core
from drynpu.ascend.operators import SCHEMAS

RELEASE = core.settings().release


def ones(*shape):
    return torch.ones(shape, device="npu", dtype=torch.float16)


def test_the_versions():
    assert torch_npu.__version__ == metadata.version("torch-npu") == "2.7.1"
    assert [each.version for each in metadata.distributions(name="torch_npu")] == ["2.7.1"]
    assert metadata.packages_distributions()["torch_npu"] == ["torch_npu"]
    assert torch.version.cann == torch_npu.npu.utils.get_cann_version() == "8.3.RC1"
    assert Path(os.environ["ASCEND_HOME_PATH"], "opp/version.info").read_text() == "Version=8.3.RC1\n"


def test_a_child_has_the_same_release_and_does_not_repeat_the_note():
    program = "import torch_npu; print(torch_npu.__version__)"
    done = subprocess.run(
        [sys.executable, "-c", program], env={"PYTHONPATH": os.environ["PYTHONPATH"]}, capture_output=True
    )
    assert done.stdout == b"2.7.1\n"


@pytest.mark.parametrize(
    ("statement", "error", "brought_by"),
    [
        ("torch_npu.npu_clipped_swiglu", AttributeError, "with release 7.3.0, as in torch_npu 2.7.1.post2"),
        ("from torch_npu import npu_fusion_attention_v3", ImportError, "with release 26.0.0"),
        ("torch.ops.npu.npu_chunk_gated_delta_rule", AttributeError, "with release 26.1.0"),
        ("torch_npu.npu_dynamic_mx_quant", AttributeError, "with release 26.0.0"),
        ("torch_npu.hifloat8", AttributeError, "with release 26.0.0"),
        ("torch.npu.set_deterministic_level(1)", AttributeError, "with release"),
        ("from torch_npu.npu.memory import host_memory_stats", ImportError, "with release"),
        ("import torch_npu.npu.npugraph_ex", ModuleNotFoundError, "with release 7.3.0"),
        ("import npugraph_ex", ModuleNotFoundError, "with release 26.0.0"),
        ("import torchair; torchair.register_replacement", AttributeError, "with release 7.3.0"),
        ("torch.npu.Event().ipc_handle()", AttributeError, "with release"),
        ("torch.npu.is_bf16_supported(False)", TypeError, "'including_emulation'.*came"),
        ("torch_npu.profiler.schedule(1, 1, skip_first_wait=0)", TypeError, "'skip_first_wait'.*came"),
        ("torch_npu.npu_rotary_mul(x, x, x, rotate=None)", RuntimeError, "argument rotate of npu_rotary_mul.*26.0.0"),
        ("torch.ops.npu.npu_rotary_mul.default(x, x, x, 'half', None)", RuntimeError, "argument rotate.*26.0.0"),
        ("torch_npu.npu_fusion_attention(x, x, x, 1, 'BNSD', sink=None)", RuntimeError, "sink.*7.3.0"),
        ("torch_npu.npu_moe_gating_top_k(x, 1, input_ids=None)", RuntimeError, "26.2.0.*2.7.1.post11"),
        ("torch.compile(lambda x: x + 1, backend='npugraph_ex')(x)", RuntimeError, "backend npugraph_ex.*7.3.0"),
        (
            "torch.compile(lambda x: torch_npu.npu_rotary_mul(x, x, x, rotate=None), backend='eager')(x)",
            RuntimeError,
            "argument rotate",
        ),
    ],
)
def test_what_it_lacks_says_which_release_brought_it(statement, error, brought_by):
    with pytest.raises(error, match=brought_by) as raised:
        exec(statement, {"torch": torch, "torch_npu": torch_npu, "x": ones(1, 1, 2, 16)})
    assert "torch_npu 2.7.1 (release 7.2.0) lacks" in str(raised.value)


def test_a_program_that_looks_first_is_told_no():
    assert not importlib.util.find_spec("npugraph_ex") and not importlib.util.find_spec("torch_npu.npu.npugraph_ex")
    modules = [each.name for each in pkgutil.iter_modules(torch.npu.__path__)]
    assert "npugraph_ex" not in modules and "memory" in modules
    assert "ExternalStream" not in [*dir(torch.npu), *torch.npu.__all__] and "Stream" in torch.npu.__all__
    assert not inspect.signature(torch.npu.is_bf16_supported).parameters and torch.npu.is_bf16_supported()


def test_every_name_of_the_layer_is_gone():
    names = [key for key in RELEASE.lacking("torch_npu.", "torchair.") if "(" not in key]
    assert len(names) > 100
    for name in names:
        with pytest.raises((AttributeError, ImportError)):
            pkgutil.resolve_name(name)


def test_every_schema_is_the_releases():
    for schema in (schema for schema in SCHEMAS if schema.namespace == "npu"):
        key, packet = f"npu::{schema.overload}", getattr(torch.ops.npu, schema.name, None)
        operator = getattr(packet, schema.overload.partition(".")[2] or "default", None)
        assert (operator is None) == RELEASE.lacks(key)
        assert not (operator and any(RELEASE.lacks(f"{key}({each.name})") for each in operator._schema.arguments))


def test_an_older_default_holds():
    x, experts = ones(2, 4), torch.zeros(2, 1, dtype=torch.int32, device="npu")
    options = {"expert_num": 1, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    assert torch_npu.npu_moe_init_routing_v2(x, experts, quant_mode=-1, **options)[0].dtype == x.dtype
    with pytest.raises(RuntimeError, match="quant_mode"):  # then 0, which needs a scale and an offset
        torch_npu.npu_moe_init_routing_v2(x, experts, **options)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_attention_still_trains(backend):
    def attend(q, keep):
        return torch_npu.npu_fusion_attention(q, q, q, 1, "BNSD", scale=0.25, keep_prob=keep)[0]

    def gradient(function, device, *more):
        torch.manual_seed(0)
        q = torch.randn(1, 1, 4, 16).to(device).requires_grad_()
        function(q, *more).square().sum().backward()
        assert q.grad.device.type == device
        return q.grad.cpu()

    under_test = torch.compile(attend, backend=backend) if backend else attend
    plain = gradient(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q), "cpu")
    torch.testing.assert_close(gradient(under_test, "npu", 1.0), plain, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient(under_test, "npu", 0.5), gradient(attend, "npu", 0.5))
    assert len(torch.ops.npu.npu_fusion_attention_grad.default._schema.returns) == 4


def test_a_backward_that_later_raises_only_warns():
    x = ones(2, 16).requires_grad_()
    with pytest.warns(UserWarning, match="no gradient flows"):
        torch_npu.npu_add_rms_norm(x, x, ones(16))[0].sum().backward()
    assert x.grad is None


def test_the_profiler_still_runs(tmp_path):
    handler = torch_npu.profiler.tensorboard_trace_handler(str(tmp_path))
    with torch_npu.profiler.profile(schedule=torch_npu.profiler.schedule(0, 1), on_trace_ready=handler) as profile:
        ones(2).sum()
        profile.step()
    assert any(tmp_path.rglob("trace_view.json"))


def test_a_variable_that_it_lacks_has_no_effect(monkeypatch):
    assert os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] == "1"
    assert torch.special.bessel_j0(torch.zeros(1, device="npu")).item() == 1
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    with pytest.warns(UserWarning):
        assert torch.npu.get_device_capability() is None
