"""Turns this process into a shapes-only run, as the device boots."""

from __future__ import annotations

import importlib

import torch

from drynpu import core
from drynpu.core.untraced import untraced
from drynpu.native_build import shapes_library
from drynpu.shapes import notes, patches
from drynpu.shapes.bridge import native

_KINDS = {
    # They touch no data.
    "left": [
        "empty", "empty_strided", "resize_", "set_", "is_set_to", "is_pinned", "_efficientzerotensor", "_pin_memory",
    ],
    # Composites that compute without the dispatcher.
    "whole": ["copy_", "_convolution", "convolution_backward", "mkldnn_convolution", "_nnpack_spatial_convolution"],
    # Beside those that torch tags so.
    "pointwise": ["copy_", "fill_", "zero_", "masked_fill_", "where", "lerp_", "isnan"],
    "overwrites": ["copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"],
    "keeps_truth": ["any", "all"],
    "product": ["mm", "addmm", "addmm_", "bmm", "baddbmm", "addbmm", "addmv", "_convolution"],
    "draws_a_mask": ["bernoulli_"],
}  # fmt: skip
_libraries: list[torch.library.Library] = []


def before_the_device(hollow_from: int) -> None:
    """The core takes its memory from the allocator that it finds."""
    core.load()
    shapes_library().load()
    native.set_hollow_from(hollow_from)
    core.native.let_memory_be_hollow(native.install_allocator())


def after_the_device() -> None:
    """The core has a kernel for each operator that has one on the CPU, which is about to be true of more."""
    from drynpu.shapes import assumptions, outlines  # noqa: F401  (they enter themselves)

    _libraries.append(torch.library.Library("drynpu_shapes", "IMPL"))
    _libraries[0].impl("note", untraced(notes.from_native), "CPU")
    native.take_over(_KINDS)
    patches.apply()
    # The first meta kernel in Python would import it, inside a kernel, where its import fails on torch 2.7.
    importlib.import_module("torch._dynamo")
