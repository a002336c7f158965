"""Functions of other libraries that are told the truth about CUDA, so that they pick their own NPU path."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from drynpu.import_hooks import when_imported

_MEMORY_SCRIPT = "accelerate.test_utils.scripts.external_deps.test_peak_memory_usage"
# The vendor's list, by module.
TOLD_THE_TRUTH = {
    "transformers.training_args": ["TrainingArguments.__post_init__"],
    "transformers.trainer": ["Trainer._load_rng_state", "Trainer._save_rng_state"],
    "transformers.trainer_utils": ["TrainerMemoryTracker.start"],
    "transformers.utils.import_utils": [
        *("is_torch_cuda_available", "is_mamba_ssm_available", "is_causal_conv1d_available"),
        *("is_torch_bf16_gpu_available", "is_torch_tf32_available"),
        *("is_bitsandbytes_available", "is_flash_attn_2_available"),
    ],
    "trl.import_utils": ["is_bitsandbytes_available"],
    "trl.trainer.utils": ["get_kbit_device_map"],
    "peft.utils.other": ["infer_device"],
    "accelerate.commands.env": ["env_command"],
    "accelerate.commands.config.default": ["write_basic_config"],
    "accelerate.launchers": ["notebook_launcher"],
    "accelerate.state": ["PartialState._prepare_backend"],
    "accelerate.utils.bnb": ["load_and_quantize_model", "get_quantized_model_device_map"],
    "accelerate.utils.environment": ["override_numa_affinity"],
    "accelerate.utils.imports": ["is_cuda_available"],
    "accelerate.utils.megatron_lm": ["initialize"],
    "accelerate.utils.modeling": ["get_max_memory"],
    "accelerate.test_utils.scripts.test_cli": ["main"],
    "accelerate.test_utils.scripts.test_script": ["training_check"],
    _MEMORY_SCRIPT: ["TorchTracemalloc.__enter__", "TorchTracemalloc.__exit__"],
}


def run_in(context: Callable[[], Any]) -> None:
    """Makes each of them run inside `context()`, once its library is imported. The vendor imports them all at once."""
    for module in TOLD_THE_TRUTH:
        # After the package itself, whose re-exports keep the unwrapped functions on the card too.
        when_imported(module.partition(".")[0], partial(_wrap_when_imported, module, context))


def _wrap_when_imported(module: str, context: Callable[[], Any], package: ModuleType) -> None:
    when_imported(module, lambda _: _wrap_members(module, context))


def _wrap_members(module: str, context: Callable[[], Any]) -> None:
    for member in TOLD_THE_TRUTH[module]:
        class_name, _, name = member.rpartition(".")
        owner = getattr(sys.modules[module], class_name, None) if class_name else sys.modules[module]
        if function := getattr(owner, name, None):
            setattr(owner, name, _wrapped(function, context))


def _wrapped(function: Callable[..., Any], context: Callable[[], Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    if hasattr(function, "cache_clear"):
        vars(call)["cache_clear"] = function.cache_clear
    return call
