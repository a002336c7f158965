"""Mixed precision: autocast and the gradient scaler."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.amp.grad_scaler import OptState
from torch.utils._pytree import tree_leaves

from drynpu.core.kernel_scope import one_kernel
from drynpu.npu import hardware
from drynpu.rules.lists import is_handed_the_scaler
from drynpu.state.devices import is_available


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)


def amp_definitely_not_available() -> bool:
    return not is_available()


class autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", enabled=enabled, dtype=dtype, cache_enabled=cache_enabled)


def _deprecated(name: str) -> None:
    message = f"torch_npu.npu.amp.{name} is deprecated: use torch.amp.{name} with device_type='npu'."
    warnings.warn(message, FutureWarning, stacklevel=3)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    _deprecated("custom_fwd")
    return torch.amp.custom_fwd(fwd, device_type="npu", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    _deprecated("custom_bwd")
    return torch.amp.custom_bwd(bwd, device_type="npu")


class GradScaler(torch.amp.GradScaler):
    """One optimizer's overflow also skips those that step after it. With `dynamic=False` none is skipped."""

    _has_overflow = False  # in any optimizer's gradients, since the last update; release 0.1.0's pickles lack it
    get_npu_overflow_flag = staticmethod(hardware.get_npu_overflow_flag)
    clear_npu_overflow_flag = staticmethod(hardware.clear_npu_overflow_flag)

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and amp_definitely_not_available():
            warnings.warn("GradScaler is enabled, but NPU is not available. Disabling.", stacklevel=2)
            enabled = False
        if enabled and growth_factor <= 1:
            raise ValueError("The growth factor must be > 1.0.")
        if enabled and backoff_factor >= 1:
            raise ValueError("The backoff factor must be < 1.0.")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def scale(self, outputs: Any) -> Any:
        for output in tree_leaves(outputs) if self._enabled else ():
            if isinstance(output, torch.Tensor) and output.device.type != "npu":
                raise ValueError(f"Device type of outputs should be npu, not {output.device.type}.")
        return super().scale(outputs)

    # torch's takes the scale's reciprocal in float64, and the vendor's does not.
    unscale_ = one_kernel(torch.amp.GradScaler.unscale_)

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        gradients = (weight.grad for group in optimizer.param_groups for weight in group["params"])
        if not allow_fp16 and any(each is not None and each.dtype == torch.float16 for each in gradients):
            raise TypeError("Attempting to unscale FP16 gradients.")  # torch's is a ValueError
        # With the first flag, an optimizer that has no gradients steps too.
        flags = {found_inf.device: found_inf, **super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)}
        self._has_overflow |= self._dynamic and any(flag.item() for flag in flags.values())
        return {device: flag.fill_(self._has_overflow) for device, flag in flags.items()}

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._has_overflow:
            return optimizer.step(*args, **kwargs)
        print("Gradient overflow. Skipping step")
        return None

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled or "closure" in kwargs or not is_handed_the_scaler(optimizer):
            return super().step(optimizer, *args, **kwargs)
        self._check_scale_growth_tracker("step")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        result = optimizer.step(*args, **kwargs, grad_scaler=self)
        state["stage"] = OptState.STEPPED
        return result

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        is_tensor = isinstance(new_scale, torch.Tensor) and new_scale.type() == "torch.npu.FloatTensor"
        if not (new_scale is None or isinstance(new_scale, float) or is_tensor):
            raise TypeError("new_scale should be a float or a 1-element torch.npu.FloatTensor.")
        super().update(self._next_scale() if new_scale is None else new_scale)
        self._has_overflow = False

    def _next_scale(self) -> float:
        scale, good_steps = self._check_scale_growth_tracker("update")
        if self._has_overflow:
            scale = scale * self._backoff_factor
            good_steps.zero_()
            print(f"Loss scaler reducing loss scale to {scale.item()}")
        elif self._dynamic and good_steps.add_(1).item() == self._growth_interval:
            scale = grown if (grown := scale * self._growth_factor).isfinite() else scale
            good_steps.zero_()
            print(f"Loss scaler increasing loss scale to {scale.item()}")
        return scale.item()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict["dynamic"]
