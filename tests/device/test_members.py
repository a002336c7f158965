"""Small members of the vendor's package that frameworks reach for."""

import os

import pytest
import torch
import torch.nn.functional as F

import torch_npu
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
