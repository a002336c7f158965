"""Every difference between torch versions and builds, found by probing for the feature.

torch is imported inside the functions: importing it can boot the device, which needs this module whole.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def has_fast_matmul(dtype_name: str) -> bool:
    """Whether this build, on this processor, has tuned matrix kernels for "bf16" or "fp16"."""
    import torch

    probe = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype_name}_supported", None)
    return bool(probe and probe())


def autocast_asks_cuda() -> bool:
    """Whether `torch.is_autocast_enabled()` answers for CUDA. From torch 2.14 it answers for the accelerator."""
    import torch

    for_cuda, for_npu = torch._C.is_autocast_enabled("cuda"), torch._C.is_autocast_enabled("npu")
    torch._C.set_autocast_enabled("npu", not for_cuda)
    answer = torch._C.is_autocast_enabled()
    torch._C.set_autocast_enabled("npu", for_npu)
    return answer == for_cuda


def add_config_option(config: ModuleType, name: str, default: object, kind: type) -> None:
    """Add an option to one of torch's config modules."""
    from torch.utils._config_module import Config, _ConfigEntry

    option: Any = Config(default=default, value_type=kind)
    takes_name = "name" in inspect.signature(_ConfigEntry).parameters  # from torch 2.10
    config._config[name] = _ConfigEntry(option, *([name] if takes_name else []))


def cache_entries(entries: Any) -> list[Any]:
    """Dynamo's compiled entries for a frame, which older releases hand over as a linked list."""
    if isinstance(entries, list):
        return entries
    return [entries, *cache_entries(entries.next)] if entries else []


def add_lambda_guard(manager: Any, check: Callable[[Any], bool], reason: str) -> None:
    """Newer releases also take the user's stack."""
    try:
        manager.add_lambda_guard(check, [reason], None)
    except TypeError:
        manager.add_lambda_guard(check, [reason])


def is_symbolic_tracing() -> bool:
    """Whether `torch.fx.symbolic_trace` is at work. `make_fx` sets the same flag, and newer releases hide it."""
    import torch

    tracing = torch.fx._symbolic_trace
    flag = tracing.is_fx_symbolic_tracing() if hasattr(tracing, "is_fx_symbolic_tracing") else tracing.is_fx_tracing()
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return flag and getattr(proxy_tensor, "_CURRENT_MAKE_FX_TRACER", None) is None


def with_fx_traces(snapshot: dict[str, Any]) -> dict[str, Any]:
    """A memory snapshot with the source lines of compiled graphs. The function came in 2.10, and then moved."""
    import torch

    for module in (torch._utils, torch.cuda.memory):
        if augment := getattr(module, "_augment_memory_snapshot_stack_traces", None):
            return dict(augment(snapshot))
    raise NotImplementedError(f"augment_with_fx_traces needs a newer torch than {torch.__version__}.")


def with_matching_dtypes(greeting: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
    """Torch 2.9's pipeline stages greet each other with an int64 that is received as a float32, and never read."""

    def matching(stage: Any) -> list[Any]:
        messages = greeting(stage)
        for message in messages:
            message.tensor = message.tensor.float()
        return messages

    return matching
