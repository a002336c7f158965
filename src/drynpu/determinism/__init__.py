"""Deterministic levels: their state, their kernels, and what keeps them true under torch.compile."""

# First, because importing torch can boot the device, which needs this package's modules whole.
import torch  # noqa: F401
