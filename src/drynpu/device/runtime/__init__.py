"""`torch.npu`, one topic a module, with the vendor's signatures."""
