# https://github.com/zai-org/CogVideo/issues/63
# Only the allocator's part of the report: one request larger than the card.
# Recent releases raise torch.OutOfMemoryError, a RuntimeError subclass.
import pytest
import torch

import torch_npu  # noqa: F401


def test_request_larger_than_the_card():
    capacity = torch.npu.get_device_properties(0).total_memory
    with pytest.raises(RuntimeError, match="NPU out of memory"):
        torch.empty(capacity + 2**30, dtype=torch.uint8, device="npu")
