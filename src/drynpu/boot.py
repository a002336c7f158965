"""Brings the device up, once, when `torch_npu` is imported."""

from __future__ import annotations

from dataclasses import asdict
from types import ModuleType

import torch

from drynpu import compat, core, enforce, hccl, missing, ops
from drynpu.compile import patches as compile_patches
from drynpu.determinism import patches as determinism_patches
from drynpu.errors import DrynpuError
from drynpu.npu import checkpoints, patches
from drynpu.rules import install
from drynpu.sizing import sizing
from drynpu.state import parts


def boot(npu_module: ModuleType) -> None:
    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != "privateuseone":
        raise DrynpuError(
            f"torch has room for one out-of-tree device, and {taken_by!r} has taken it. "
            "Do not import that backend, and set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if it loads by itself."
        )
    settings = core.settings()
    enforce.policy()  # a misspelt rule is refused now, not at its first use
    # Before the rename: torch asks the hooks whether there is an accelerator as soon as it has a name.
    figures = {name: value for name, value in asdict(core.profile().facts).items() if isinstance(value, int)}
    if hollow_from := sizing().hollow_from:
        from drynpu.shapes import start as shapes

        shapes.before_the_device(hollow_from)
    core.native.install(settings.devices, settings.memory, figures)
    install.connect()
    install.install(core.profile())
    for dtype_name in ("bf16", "fp16"):
        if not hollow_from and not compat.has_fast_matmul(dtype_name):
            core.native.widen(dtype_name)
    patches.apply(npu_module)
    determinism_patches.apply()
    compile_patches.apply()
    ops.register()
    hccl.register()
    missing.explain_missing_modules()
    parts.watch()
    if hollow_from or sizing().steps:
        from drynpu.state.steps import StepCounter

        StepCounter(sizing().steps).install()
    shapes.after_the_device() if hollow_from else checkpoints.refuse_stand_ins()
