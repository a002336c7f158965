"""Importing this makes a CUDA script run on the card."""

from drynpu.npu.transfer import patches as _patches

__all__: list[str] = []

_patches.apply()
