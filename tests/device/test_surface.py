"""The vendor's names and signatures, and the small functions behind them."""

import ctypes
import importlib
import json
import runpy

import pytest
import torch

import torch_npu
from helpers import ROOT, assert_same

TOOL = runpy.run_path(str(ROOT / "tools/check_surface.py"))


@pytest.fixture(autouse=True)
def options_are_restored(monkeypatch):
    from drynpu.state import options

    monkeypatch.setattr(options, "_values", dict(options._values))


def test_signatures_are_the_vendors():
    outcomes = TOOL["compare"](json.loads(TOOL["SIGNATURES"].read_text()))
    assert outcomes["different"] == []
    assert len(outcomes["working"]) >= 308


def test_the_check_sees_a_difference():
    name = "torch_npu.npu.synchronize"
    for signature in ("(device)", "(card=None)", "(device=0)", "(*, device=None)"):
        assert len(TOOL["compare"]({name: signature})["different"]) == 1
    assert TOOL["compare"]({name + "d": "()"})["missing"] == [name + "d"]
    assert TOOL["without_annotations"]("(a: Dict[str, int] = 'x, y', *b: int) -> int") == "(a='x, y', *b)"


@pytest.mark.parametrize(
    ("module", "name"),
    [("", "set_option"), (".memory", "MemPool"), (".random", "seed"), (".streams", "Event"), (".amp", "autocast")],
)
def test_star_imports_give_the_vendors_names(module, name):
    names = {}
    exec(f"from torch_npu.npu{module} import *", names)
    assert name in names
    assert set(names) - {"__builtins__"} == set(importlib.import_module(f"torch_npu.npu{module}").__all__)
    assert "get_soc_version" not in names


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("init_dump", ()), ("utilization", ()), ("stop_device", (0,)), ("NPUPluggableAllocator", ("a.so", "a", "f"))],
)
def test_what_needs_a_card_refuses_by_name(name, arguments):
    with pytest.raises(NotImplementedError, match=f"torch.npu.{name} needs"):
        getattr(torch.npu, name)(*arguments)


def test_options_share_one_store():
    read = torch_npu._C._npu_getOption
    assert (read("ACL_AICORE_NUM"), read("unknown")) == (b"", None)
    torch.npu.set_option({"ACL_AICORE_NUM": 4, "jitCompile": "enable", "MM_BMM_ND_ENABLE": "disable"})
    assert read("ACL_AICORE_NUM") == b"4"
    assert not torch.npu.is_jit_compile_false() and not torch.npu.get_mm_bmm_format_nd()
    torch.npu.config.allow_internal_format = torch.npu.matmul.allow_hf32 = True
    assert read("ALLOW_INTERNAL_FORMAT") == read("ALLOW_MATMUL_HF32") == b"enable"
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert not torch.npu.conv.allow_hf32
    assert torch.npu.aclnn.allow_hf32
    torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_HF32
    assert torch.npu.matmul.cube_math_type is torch.npu.CubeMathType.USE_HF32
    torch.npu.use_compatible_impl(True)
    assert torch.npu.are_compatible_impl_enabled()


@pytest.mark.parametrize(
    ("option", "error", "text"),
    [
        ({"ACL_PRECISION_MODE": "500"}, ValueError, "value of ACL_PRECISION_MODE"),
        ({"ACL_AICORE_NUM": 33}, ValueError, "value of ACL_AICORE_NUM"),
        ({"ACL_PRECISON_MODE": "x"}, RuntimeError, "invalid npu option name:ACL_PRECISON_MODE"),
        ({"mdldumpswitch": "enable"}, NotImplementedError, "mdldumpswitch"),
    ],
)
def test_a_bad_option_changes_nothing(option, error, text):
    with pytest.raises(error, match=text):
        torch.npu.set_option({"jitCompile": "enable", **option})
    assert torch.npu.is_jit_compile_false()


def test_a_streams_limit_overrides_its_cards(monkeypatch):
    monkeypatch.setattr("drynpu.npu.limits._of_cards", {})
    monkeypatch.setattr(torch.npu.set_device_limit, "called", False)
    stream = torch.npu.Stream(1)
    torch.npu.set_device_limit(1, cube_num=12)
    torch.npu.set_stream_limit(stream, vector_num=8)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 8}
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 40}
    assert torch.npu.get_device_limit(0)["cube_core_num"] == 20
    with pytest.raises(RuntimeError, match="already been called"):
        torch.npu.set_device_limit(0, 1)
    with pytest.raises(RuntimeError, match="the card has 20"):
        torch.npu.set_stream_limit(stream, cube_num=21)


def test_bad_arguments_get_the_cards_words():
    with pytest.raises(OverflowError, match="negative value"):
        torch.npu.set_op_timeout_ms(-1)
    with pytest.raises(OverflowError, match="32 bits"):
        torch.npu.set_op_timeout_ms(2**32)
    with pytest.raises(AssertionError, match="Invalid peer device id"):
        torch.npu.can_device_access_peer(0, 2)


def test_an_external_stream_keeps_its_handle_and_takes_no_events():
    handle = ctypes.c_void_p()
    assert torch.npu.npurt().npuStreamCreate(ctypes.addressof(handle)) == 0
    stream = torch.npu.ExternalStream(handle.value)
    with torch.npu.stream(stream):
        assert torch.npu.current_stream().npu_stream == handle.value
        assert_same(torch.ones(2, device="npu") * 2, torch.full((2,), 2.0))
    for call in (stream.synchronize, stream.query, stream.record_event):
        with pytest.raises(RuntimeError, match="External NPU stream is not supported"):
            call()
    assert [torch.npu.npurt().npuStreamDestroy(handle.value) == 0 for _ in range(2)] == [True, False]
    with pytest.raises(RuntimeError, match="no stream with id 9999"):
        torch.npu.Stream(stream_id=9999, device_index=0, device_type=stream.device_type)


def test_an_external_event_and_a_host_function_follow_a_stream():
    stream, event, seen = torch.npu.SyncLaunchStream(1), torch.npu.ExternalEvent(), []
    event.record(stream)
    event.wait(stream)
    event.reset(stream)
    assert event.device == stream.device == torch.device("npu:1")
    torch.npu._launch_host_func(stream, seen.append, 5)
    assert seen == [5]


def test_sync_debug_mode_sees_waits_and_nothing_else(capfd):
    x, host = torch.ones(4, 8, dtype=torch.float16, device="npu"), torch.ones(2)
    groups = {"smooth_scales": x[:1], "group_index": torch.tensor([4], dtype=torch.int32, device="npu")}
    try:
        torch.npu.set_sync_debug_mode("error")
        assert torch.npu.get_sync_debug_mode() == 2
        for wait in (x[0, 0].item, x.cpu, x.tolist, host.npu, torch.npu.current_stream().synchronize):
            with pytest.raises(RuntimeError, match="called a synchronizing NPU operation"):
                wait()
        x[0] = 2
        (x * 2 + 1).float().to("cpu", non_blocking=True)
        host.sum().item()
        torch_npu.npu_dynamic_quant(x, **groups)  # its formula reads group_index
        torch.npu.set_sync_debug_mode("warn")
        assert x[0, 0].item() == 2
    finally:
        torch.npu.set_sync_debug_mode(0)
    x.cpu()
    assert capfd.readouterr().err.count("synchronizing") == 1


def test_deterministic_markers_cover_the_same_span_in_backward():
    seen = []

    def watched(tensor):
        seen.append(torch.are_deterministic_algorithms_enabled())
        result = tensor * 2
        result.register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
        return result

    x = torch.ones(2, device="npu", requires_grad=True)
    inside = watched(torch.npu.enable_deterministic_with_backward(watched(x) + 0)) + 0
    watched(torch.npu.disable_deterministic_with_backward(inside)).sum().backward()
    assert seen == [False, True, False] * 2
    assert_same(x.grad, torch.full((2,), 8.0))


def test_sdp_kernel_sets_torchs_flags_for_its_block():
    with pytest.warns(UserWarning, match="does not support"), torch.npu.sdp_kernel(enable_flash=False):
        assert not torch.npu.flash_sdp_enabled() and torch.npu.math_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_the_graph_compilers_other_ways_in():
    def function(x):
        return x.sin() + 1

    x = torch.randn(3)
    assert_same(torch.npu.npugraph_ex.inference.cache_compile(function)(x.npu()), function(x))
    compiled = torch.compile(function, backend=torch.npu.npugraph_ex.compile_fx)
    assert_same(compiled(x.npu()), function(x))
