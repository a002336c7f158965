"""The `npu` device: PyTorch's PrivateUse1 backend, with the host's memory and arithmetic."""

# First, because importing torch can load the overlay, which needs this package's modules whole.
import torch  # noqa: F401
