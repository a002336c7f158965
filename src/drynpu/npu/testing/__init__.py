"""`torch_npu.testing`: what the vendor's test files import. It needs numpy, as they do."""
