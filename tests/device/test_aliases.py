import gc

import torch

from drynpu.core.aliases import on_card, on_host
from helpers import assert_same


def test_a_host_alias_shares_memory_and_leads_back():
    source = torch.zeros(2, 3, device="npu:1")
    (alias,) = on_host([source.t()[1:]])
    alias.fill_(1)
    assert alias.is_cpu
    assert_same(source, torch.tensor([[0.0, 1, 1]] * 2))
    assert on_card([alias], 0)[0].untyped_storage() is source.untyped_storage()


def test_host_memory_is_charged_once():
    torch.npu.init()  # the statistics read 0 until then
    gc.collect()  # or an earlier test's garbage may be freed in the middle
    before, host = torch.npu.memory_allocated(), torch.ones(120)
    whole, part = on_card([host, host[60:]], 0)
    part.zero_()
    assert torch.npu.memory_allocated() == before + 512
    assert_same(whole, host)
