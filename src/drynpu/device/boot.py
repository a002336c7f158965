"""Brings the device up, once, when `torch_npu` is imported."""

from __future__ import annotations

from functools import partial
from types import ModuleType

import torch

from drynpu import compat
from drynpu.ascend.autocast import POLICIES
from drynpu.ascend.leniency import LENIENCIES
from drynpu.determinism import native as invariant_kernels
from drynpu.determinism import patches as determinism_patches
from drynpu.device import core, hccl, missing, ops, patches, recurrent
from drynpu.device.compile import patches as compile_patches
from drynpu.device.ops import communicating
from drynpu.device.rules import enforce, judge
from drynpu.errors import DrynpuError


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
    core.call("install", settings.devices, settings.memory)
    for operator, policy in POLICIES.items():
        core.call("register_autocast", operator, policy)
    for operator, leniency in LENIENCIES.items():
        core.call("set_leniency", operator, leniency)
    for dtype_name in ("bf16", "fp16"):
        if not compat.has_fast_matmul(dtype_name):
            core.call("widen", dtype_name)
    patches.apply(npu_module)
    judge.register()
    recurrent.register()
    invariant_kernels.devices.append(partial(core.call, "use_substitutes"))
    determinism_patches.apply()
    compile_patches.apply()
    ops.register()
    communicating.register()
    hccl.register()
    missing.explain_missing_modules()
