"""Every difference between torch versions and builds, found by probing for the feature.

torch is imported inside the functions: importing it can boot the device, which needs this module whole.
"""

from __future__ import annotations


def has_fast_matmul(dtype_name: str) -> bool:
    """Whether this build, on this processor, has tuned matrix kernels for "bf16" or "fp16"."""
    import torch

    probe = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype_name}_supported", None)
    return bool(probe and probe())
