# https://github.com/sgl-project/sglang/issues/14159
# Views of any rank are fine; a device-side copy of more than 8 dimensions is not.
import pytest
import torch

import torch_npu  # noqa: F401


def test_device_copy_refuses_rank_nine():
    flat = torch.arange(2**9, dtype=torch.float32).to("npu")
    shuffled = flat.view([2] * 9).permute(8, 7, 6, 5, 4, 3, 2, 1, 0)
    with pytest.raises(RuntimeError, match="8 dimensions"):
        shuffled.reshape(-1).cpu()
