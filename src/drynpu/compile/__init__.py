"""torch.compile for the device: Inductor's CPU code, run on zero-copy aliases."""
