"""`torch_npu.contrib.transfer_to_npu`: a CUDA script runs on the card.

It converts what the vendor's module converts and no more, so a script that needs a further edit fails here too.
"""

from __future__ import annotations

import importlib

from drynpu import core


def follow_environment() -> None:
    """The vendor's switch for a script that cannot be edited. Called last when `torch_npu` is imported."""
    value = core.variable("TORCH_TRANSFER_TO_NPU")
    if value not in (None, "0", "1"):
        raise ValueError(f"Invalid value for TORCH_TRANSFER_TO_NPU: {value!r}. It has to be 0 or 1.")
    if value == "1":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
