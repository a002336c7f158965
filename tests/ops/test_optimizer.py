import copy

import pytest
import torch

from helpers import assert_same
from torch_npu.optim import NpuFusedAdamW


@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_is_adamw(amsgrad):
    plain, x = torch.nn.Linear(4, 3), torch.randn(5, 4)
    fused, options = copy.deepcopy(plain).npu(), {"lr": 0.1, "betas": (0.8, 0.5), "amsgrad": amsgrad}
    reference, optimizer = (
        torch.optim.AdamW(plain.parameters(), **options),
        NpuFusedAdamW(fused.parameters(), **options),
    )
    for _ in range(4):
        for model, own, inputs in ((plain, reference, x), (fused, optimizer, x.npu())):
            own.zero_grad()
            model(inputs).square().sum().backward()
        assert_same(optimizer.clip_grad_norm_fused_(5), torch.nn.utils.clip_grad_norm_(plain.parameters(), 5))
        reference.step(), optimizer.step()
        state, optimizer = optimizer.state_dict(), NpuFusedAdamW(fused.parameters())
        optimizer.load_state_dict(state)
    assert_same(fused.weight, plain.weight)


def test_what_the_card_refuses():
    weight = torch.ones(2, dtype=torch.bfloat16, device="npu", requires_grad=True)
    weight.sum().backward()
    with pytest.raises(TypeError, match="either float32 or float16"):
        NpuFusedAdamW([weight]).step()
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        NpuFusedAdamW([weight]).zero_grad(set_to_none=True)
    with pytest.raises(ValueError, match="Invalid beta parameter at index 1"):
        NpuFusedAdamW([weight], betas=(0.9, 1))
