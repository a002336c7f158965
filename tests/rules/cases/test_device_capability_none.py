# https://github.com/flagos-ai/FlagGems/pull/1549
# There is no capability tuple, so CUDA-style version comparisons break.
import pytest
import torch

import torch_npu  # noqa: F401


def test_device_capability_is_none(monkeypatch):
    monkeypatch.delenv("TORCH_NPU_DEVICE_CAPABILITY", raising=False)
    with pytest.warns(UserWarning):
        capability = torch.npu.get_device_capability()
    assert capability is None
