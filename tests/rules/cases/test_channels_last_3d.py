# https://github.com/sgl-project/sglang/pull/21633
# The PR branches around this call; the error is from csrc/aten/common/TensorProperties.cpp.
import pytest
import torch

import torch_npu  # noqa: F401


def test_contiguous_refuses_channels_last_3d():
    video = torch.ones(2, 3, 4, 5, 6).to("npu")
    with pytest.raises(RuntimeError, match="contiguous memory format"):
        video.contiguous(memory_format=torch.channels_last_3d)
