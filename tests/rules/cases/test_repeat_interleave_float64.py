# https://github.com/huggingface/diffusers/issues/10428
# float64 survives the move to the device; the kernel then refuses it.
import pytest
import torch

import torch_npu  # noqa: F401


def test_repeat_interleave_refuses_float64():
    table = torch.ones(4, 3, dtype=torch.float64).to("npu")
    assert table.dtype == torch.float64
    with pytest.raises(RuntimeError, match="DT_DOUBLE"):
        table.repeat_interleave(2, dim=1).cpu()
