# https://github.com/LMCache/LMCache-Ascend/pull/71
# A table left on the host, looked up with positions on the device.
import pytest
import torch

import torch_npu  # noqa: F401


def test_index_select_refuses_mixed_devices():
    table = torch.ones(6, 4)
    positions = torch.tensor([1, 2]).to("npu")
    with pytest.raises(RuntimeError, match="same device"):
        table.index_select(0, positions)
