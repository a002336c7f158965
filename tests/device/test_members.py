"""Small members of the vendor's package that frameworks reach for."""

import ctypes
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from drynpu.state import allocator_config
from torch_npu.utils import FlopsCounter, flops_count


@pytest.fixture
def counter():
    made = FlopsCounter()
    made.start()
    yield made
    made.stop()


def ones(*shape):
    return torch.ones(shape, device="npu", requires_grad=True)


def packed_attention():
    x, ends = ones(8, 2, 16), {"actual_seq_qlen": [3, 8], "actual_seq_kvlen": [3, 8]}
    return torch_npu.npu_fusion_attention(x, x, x, 2, "TND", **ends)[0]


@pytest.mark.parametrize(
    ("work", "flops"),
    [
        (lambda: F.linear(ones(2, 3, 4), ones(5, 4), ones(5)), 2 * 6 * 4 * 5),
        (lambda: ones(2, 3, 4) @ ones(2, 4, 5), 2 * 6 * 4 * 5),
        (lambda: F.conv2d(ones(1, 2, 5, 5), ones(3, 2, 3, 3)), 2 * 9 * 3 * 18),
        (lambda: F.scaled_dot_product_attention(*[ones(1, 2, 4, 16)] * 3), 2 * 4 * 4 * 32),
        (lambda: torch_npu.npu_fusion_attention(ones(1, 4, 32), *[ones(1, 5, 16)] * 2, 2, "BSH")[0], 2 * 4 * 5 * 32),
        (packed_attention, 2 * 2 * 4 * 4 * 32),
    ],
)
def test_flops_forward_and_backward(counter, work, flops):
    result = work()
    assert result.is_npu and counter.get_flops() == [flops, flops]
    counter.pause()
    result.sum().backward()
    assert counter.get_flops() == [flops, 3 * flops]
    counter.resume()
    with torch.inference_mode():
        work()
    assert counter.get_flops() == [2 * flops, 4 * flops]


def test_flops_are_the_cards_alone_and_end_at_stop(counter):
    torch.ones(2, 2) @ torch.ones(2, 2), ones(3, 4) @ ones(4)
    with pytest.warns(FutureWarning):
        assert flops_count.FlopsCounter().get_flops() == [24, 24]
    counter.stop()
    ones(2, 2) @ ones(2, 2)
    assert counter.get_flops() == [0, 0]


def test_a_parallel_store():
    server = torch_npu.distributed.ParallelStore(port=0, agent_run=True, is_server=True, wait_workers=False)
    client = torch_npu.ParallelStore(port=server.port)
    client.set("key", "value")
    assert torch.distributed.PrefixStore("own", server).add("count", 2) == 2
    assert (server.get("key"), client.add("own/count", 1)) == (b"value", 3)


def test_modules_that_libraries_import():
    from torch_npu.op_plugin.atb import _atb_ops
    from torch_npu.utils import patch_getenv

    _atb_ops._register_atb_extensions()
    assert _atb_ops._npu_paged_attention is torch.ops.atb._npu_paged_attention
    assert patch_getenv._orig_getenv is os.getenv
    assert not hasattr(torch_npu, "_npu_paged_attention_mla")


@pytest.mark.parametrize("kind", [torch.npu.Event, torch.npu.ExternalEvent])
def test_streams_and_events_are_arguments_for_ctypes(kind):
    stream, event = torch.npu.Stream(), kind()
    assert ctypes.cast(stream, ctypes.c_void_p).value == stream.npu_stream
    assert event.npu_event == 0 and event._as_parameter_.value is None
    torch.npu._sleep(1000)
    event.record()
    assert event._as_parameter_.value == event.npu_event > 0


def test_a_stream_is_set_through_the_extension_module():
    stream, before = torch.npu.Stream(), torch.npu.current_stream()
    with mock.patch("torch_npu._C._npu_setStream") as patched, torch.npu.stream(mock.MagicMock()):
        assert patched.call_count == 1
    with torch.npu.stream(before):
        torch_npu._C._npu_setStream(stream_id=stream.stream_id, device_index=0, device_type=stream.device_type)
        assert torch.npu.current_stream() == stream
    assert torch.npu.current_stream() == before


def test_an_observer_hears_of_a_request_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(allocator_config, "out_of_memory_observers", [])
    heard, total = [], torch.npu.mem_get_info()[1]
    torch_npu._C._npu_attach_out_of_memory_observer(lambda *figures: heard.append(figures))
    torch.empty(8, device="npu")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 * total, dtype=torch.uint8, device="npu")
    assert heard == [(0, 2 * total, total, torch.npu.mem_get_info()[0])]


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False
    torch.npu.set_mm_bmm_format_nd(True)


def test_cast_weight_follows_the_switches(internal_formats):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Conv2d(1, 1, 1))
    weight = model[0].weight.detach().clone()
    model.cast_weight("npu")
    torch.npu.set_mm_bmm_format_nd(False)
    model.cast_weight("cpu")
    assert model[0].weight.is_cpu
    model.cast_weight("npu")
    assert torch_npu.get_npu_format(model[0].weight) == torch_npu.Format.FRACTAL_NZ and model[1].weight.is_cpu
    assert torch.equal(model[0].weight.cpu(), weight)


def test_empty_with_format(internal_formats):
    plain = torch_npu.empty_with_format((3, 5), device="npu")
    tiled = torch_npu.empty_with_format((3, 5), dtype=torch.float16, device="npu:0", acl_format=29)
    assert plain.is_npu and plain.dtype == torch.float32 and torch_npu.get_npu_format(plain) == 2
    assert tiled.shape == (3, 5) and torch_npu.get_npu_format(tiled) == 29 and tiled.untyped_storage().nbytes() == 512
    with pytest.raises(RuntimeError, match="Expected NPU tensor"):
        torch_npu.empty_with_format((3, 5))


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="older torch has none")
def test_torchs_own_graph_captures_on_the_current_stream():
    graph, x = torch.accelerator.Graph(), torch.zeros(2, device="npu")
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch.npu.stream(torch.npu.Stream()), graph:
        x += 1
    graph.instantiate()
    graph.replay()
    graph.replay()
    assert x.tolist() == [2, 2]


def test_a_task_groups_handle_has_the_vendors_type():
    with torch.npu.graph(torch.npu.NPUGraph()):
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        handle = torch.npu.graph_task_group_end(torch.npu.current_stream())
    assert isinstance(handle, torch_npu._C._NPUTaskGroupHandle)


def test_a_graph_draws_from_the_state_that_was_swapped_in():
    """As Megatron's tracker does for tensor parallel dropout."""
    torch.npu.init()
    default, other = torch.npu.default_generators[0], torch.Generator("npu")

    def draw():
        first, own = torch.rand(4, device="npu"), default.graphsafe_get_state()
        default.graphsafe_set_state(other)
        second = torch.rand(4, device="npu")
        default.graphsafe_set_state(own)
        return first, second, torch.rand(4, device="npu")

    def seed():
        default.manual_seed(1)
        other.graphsafe_get_state().manual_seed(2)

    seed()
    expected = [torch.cat(draw()).tolist() for _ in range(2)]
    assert expected[0][4:8] == torch.rand(4, device="npu", generator=torch.Generator("npu").manual_seed(2)).tolist()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        drawn = torch.cat(draw())
    seed()
    for values in expected:
        graph.replay()
        assert drawn.tolist() == values
    assert (default.initial_seed(), other.initial_seed(), default.get_offset()) == (1, 2, 2 * other.get_offset())
