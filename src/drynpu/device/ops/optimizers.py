"""`torch_npu.optim`. Parameters stay in their own storage, where the card joins them into one buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from drynpu.device import missing


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    is_fused_optimizer = True
    get_combined_params = missing.refusing("torch_npu.optim.NpuFusedOptimizerBase.get_combined_params")
    get_combined_grads = missing.refusing("torch_npu.optim.NpuFusedOptimizerBase.get_combined_grads")

    def __init__(self, params: Any, default: dict[str, Any]) -> None:
        super().__init__(params, default)

    def _with_gradients(self) -> Iterator[tuple[dict[str, Any], Any]]:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not parameter.is_npu:
                    raise RuntimeError(
                        f"Expected NPU tensor, but a fused optimizer's parameter is on {parameter.device}"
                    )
                if parameter.dtype not in (torch.float32, torch.float16):
                    raise TypeError(
                        f"A fused optimizer's parameters must be either float32 or float16, but got {parameter.dtype}"
                    )
                if parameter.grad.is_sparse:
                    raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
                yield group, parameter

    def _update(self, group: dict[str, Any], parameter: Any) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.no_grad():  # the closure too, as on the card
            loss = closure() if closure else None
            for group, parameter in list(self._with_gradients()):
                self._update(group, parameter)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameter for _, parameter in self._with_gradients()]
        total = torch.nn.utils.get_total_norm([parameter.grad.float() for parameter in parameters], norm_type)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
        return total


class NpuFusedAdamW(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        for name, value in (("learning rate", lr), ("epsilon value", eps), ("weight_decay value", weight_decay)):
            if value < 0:
                raise ValueError(f"Invalid {name}: {value}")
        for index, beta in enumerate(betas):
            if not 0 <= beta < 1:
                raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, defaults)

    def _update(self, group: dict[str, Any], parameter: Any) -> None:
        state, grad, (beta1, beta2) = self.state[parameter], parameter.grad, group["betas"]
        if not state:
            moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
            state.update({name: torch.zeros_like(parameter) for name in moments}, step=0)
        state["step"] += 1
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        denominator = square.sqrt().div_(math.sqrt(1 - beta2 ** state["step"])).add_(group["eps"])
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.addcdiv_(mean, denominator, value=-group["lr"] / (1 - beta1 ** state["step"]))
