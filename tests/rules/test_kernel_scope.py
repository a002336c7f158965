"""A verdict depends on the call alone, and what happens inside one of the card's kernels does not count."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_npu
from drynpu import core
from helpers import assert_same

CHANNELS_LAST = {"memory_format": torch.channels_last}
MIB = 2**20


def test_how_a_call_is_spelt_changes_nothing():
    with pytest.raises(RuntimeError, match="contiguous memory format"):
        torch.ones(2, 2, 2, 2).npu().contiguous(**CHANNELS_LAST)


def test_nor_does_another_call_in_the_same_function(never=False):
    image = torch.randn(2, 2, 2, 2).clone(memory_format=torch.channels_last)
    if never:
        torch.empty(3)
    assert_same(torch.constant_pad_nd(image.npu(), (1, 1)), torch.constant_pad_nd(image, (1, 1)))


@pytest.mark.parametrize(("name", "results"), [("npu_fast_gelu", 8), ("npu_dynamic_quant", 4)])
def test_a_fused_operator_pays_for_its_results_alone(name, results):
    x = torch.ones(2048, 2048).bfloat16().npu()
    gc.collect()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    getattr(torch_npu, name)(x)
    assert results <= (torch.npu.max_memory_allocated() - before) / MIB <= results + 1


def test_the_scope_covers_a_composites_backward_and_no_more():
    seen = {}

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen[op.overloadpacket.__name__] = core.native.in_kernel()
            return op(*args, **(kwargs or {}))

    x = torch.ones(3, device="npu", requires_grad=True)
    repeated = x.sin().repeat_interleave(torch.tensor([1, 2, 3]).npu())
    repeated.register_hook(torch.tanh)
    with Watch():
        repeated.sum().backward()
    assert (seen["tanh"], seen["index_add"], seen["cos"]) == (False, True, False)


def test_a_checkpoint_reruns_the_users_code_outside_the_scope():
    dtypes = []

    def block(x):
        dtypes.append(x.double().dtype)
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 1, 4, 4, device="npu", requires_grad=True)
    checkpoint(block, x, use_reentrant=False).sum().backward()
    assert dtypes == [torch.float32] * 2


def test_an_error_leaves_the_scope():
    with pytest.raises(RuntimeError):
        F.group_norm(torch.ones(2, 3).npu(), 2)
    with pytest.raises(RuntimeError):
        torch_npu.npu_swiglu(torch.ones(3).npu())
    assert not core.native.in_kernel()
