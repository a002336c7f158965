"""Streams that a capture leaves behind, and the older kernels, which it cannot record."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu


def captured(work):
    graph = torch.npu.NPUGraph()
    with torch.no_grad(), torch.npu.graph(graph):
        work()
    return graph


@pytest.mark.parametrize(
    ("steps", "is_joined"),
    [
        ("a<0 a 0<a", True),
        ("a<0 a b<a b 0<b", True),
        ("a<0", True),  # it has done nothing
        ("a<0 a", False),
        ("a<0 0<a a", False),
        ("a<0 a b<a b 0<a", False),
    ],
)
def test_a_capture_waits_for_each_stream_that_branched_off_it(steps, is_joined):
    """`a<0` has stream a wait for the captured one, and `a` runs a kernel on it."""
    x = torch.zeros(1).npu()

    def work():
        streams = {"0": torch.npu.current_stream(), "a": torch.npu.Stream(), "b": torch.Stream("npu")}
        x.add_(1)
        for step in steps.split():
            if "<" in step:
                torch.Stream.wait_stream(streams[step[0]], streams[step[2]])
            else:
                with torch.npu.stream(streams[step]):
                    x.add_(1)

    if is_joined:
        captured(work).replay()
        assert x.item() == 1 + sum("<" not in step for step in steps.split())
    else:
        with pytest.raises(RuntimeError, match="107025"):
            captured(work)


def test_internal_formats_send_some_calls_to_the_older_kernels(monkeypatch):
    x = torch.ones(16, 16).half().npu()
    convolve = lambda: F.conv1d(x[None], x[..., None])  # noqa: E731
    captured(convolve)
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    tiled = torch_npu.npu_format_cast(x, 29)
    captured(lambda: (F.linear(x, tiled, x[0]), F.conv3d(x.view(1, 1, 4, 8, 8), x.view(1, 1, 4, 8, 8))))
    pinned = x.cpu().pin_memory()
    captured(lambda: x.copy_(pinned, non_blocking=True))
    for work in (convolve, lambda: tiled + 1, lambda: tiled @ x, lambda: tiled.copy_(pinned, non_blocking=True)):
        with pytest.raises(RuntimeError, match="Cannot run aclop operators"):
            captured(work)


def test_jit_compile_sends_nearly_all_there():
    x = torch.ones(4).npu()
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        with pytest.raises(RuntimeError, match="Cannot run aclop operators"):
            captured(x.exp)
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


def test_an_lstm_of_several_layers_runs_but_cannot_be_captured():
    x, one, two = torch.ones(2, 1, 4).npu(), torch.nn.LSTM(4, 4).npu(), torch.nn.LSTM(4, 4, 2).npu()
    captured(lambda: one(x))
    assert two(x)[0].is_npu
    with pytest.raises(RuntimeError, match="Cannot run aclop operators"):
        captured(lambda: two(x))
