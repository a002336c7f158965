"""`torch_npu.optim`: each optimizer's published update, with the vendor's defaults and names of state."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from drynpu.ops.optimizer_base import DTYPES, Group, NpuFusedOptimizerBase, clip_gradients

Betas = tuple[float, float]
_SPELLINGS = {"lr": "learning rate", "eps": "epsilon value", "e": "epsilon value"}
_LARGEST_WEIGHT_NORM = 10
# The share of the learning rate after the warm-up, by the share of the steps that are done.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_cosine": lambda done, _: (1 + math.cos(math.pi * done)) / 2,
    "warmup_constant": lambda *_: 1,
    "warmup_linear": lambda done, warmup: max((1 - done) / (1 - warmup), 0),
    "warmup_poly": lambda done, _: math.sqrt(max(1 - done, 0)),
}


def _expect(is_valid: bool, what: str, value: object) -> None:
    if not is_valid:
        raise ValueError(f"Invalid {what}: {value}")


def _checked(unchecked: dict[str, Any] | None = None, **not_negative: Any) -> dict[str, Any]:
    """An optimizer's defaults."""
    for name, value in not_negative.items():
        if name == "betas":
            for index, beta in enumerate(value):
                _expect(0 <= beta < 1, f"beta parameter at index {index}", beta)
        elif value is not required:
            _expect(value >= 0, _SPELLINGS.get(name, f"{name} value"), value)
    return not_negative | (unchecked or {})


def _with_decay(group: Group, parameter: Any) -> Any:
    return parameter.grad.add(parameter, alpha=group["weight_decay"]) if group["weight_decay"] else parameter.grad


def _average_square(average: Tensor, values: Tensor, kept: float) -> Tensor:
    return average.mul_(kept).addcmul_(values, values, value=1 - kept)


def _moments(state: dict[str, Any], grad: Tensor, betas: Betas) -> tuple[Tensor, Tensor]:
    return state["exp_avg"].lerp_(grad, 1 - betas[0]), _average_square(state["exp_avg_sq"], grad, betas[1])


def _adam_terms(state: dict[str, Any], grad: Tensor, group: Group) -> tuple[Tensor, Tensor, float]:
    """The mean, what divides it, and the step's size, corrected for their start at zero."""
    mean, square = _moments(state, grad, group["betas"])
    if group.get("amsgrad"):
        square = state["max_exp_avg_sq"].clamp_(min=square)
    first, second = (1 - beta ** state["step"] for beta in group["betas"])
    return mean, square.sqrt().div_(math.sqrt(second)).add_(group["eps"]), group["lr"] / first


def _adam_step(optimizer: NpuFusedOptimizerBase, group: Group, parameter: Tensor, grad: Tensor) -> None:
    state = optimizer._counted_state(parameter, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"])
    mean, divisor, size = _adam_terms(state, grad, group)
    parameter.addcdiv_(mean, divisor, value=-size)


class NpuFusedSGD(NpuFusedOptimizerBase):
    __module__ = "torch_npu.optim.npu_fused_sgd"

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        others = {"dampening": dampening, "nesterov": nesterov}
        defaults = _checked(others, lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (dampening or not momentum):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, defaults)

    def _update(self, group: Group, parameter: Any) -> None:
        direction = _with_decay(group, parameter)
        if momentum := group["momentum"]:
            state = self.state[parameter]
            if (velocity := state.get("momentum_buffer")) is None:
                velocity = state["momentum_buffer"] = direction.clone()
            else:
                velocity.mul_(momentum).add_(direction, alpha=1 - group["dampening"])
            direction = direction.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        parameter.add_(direction, alpha=-group["lr"])


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    __module__ = "torch_npu.optim.npu_fused_adadelta"

    def __init__(
        self, params: Any, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0
    ) -> None:
        _expect(rho <= 1, "rho value", rho)
        super().__init__(params, _checked(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay))

    def _update(self, group: Group, parameter: Any) -> None:
        state, grad = self._counted_state(parameter, "square_avg", "acc_delta"), _with_decay(group, parameter)
        spread = (_average_square(state["square_avg"], grad, group["rho"]) + group["eps"]).sqrt_()
        change = (state["acc_delta"] + group["eps"]).sqrt_().div_(spread).mul_(grad)
        _average_square(state["acc_delta"], change, group["rho"])
        parameter.add_(change, alpha=-group["lr"])


class NpuFusedAdam(NpuFusedOptimizerBase):
    __module__ = "torch_npu.optim.npu_fused_adam"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, _checked({"amsgrad": amsgrad}, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def _update(self, group: Group, parameter: Any) -> None:
        _adam_step(self, group, parameter, _with_decay(group, parameter))


class NpuFusedAdamW(NpuFusedOptimizerBase):
    __module__ = "torch_npu.optim.npu_fused_adamw"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, _checked({"amsgrad": amsgrad}, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))

    def _update(self, group: Group, parameter: Any) -> None:
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        _adam_step(self, group, parameter, parameter.grad)


class NpuFusedAdamP(NpuFusedOptimizerBase):
    """Heo et al., 2021: where a weight's scale does not matter, Adam's step loses its part along the weight."""

    __module__ = "torch_npu.optim.npu_fused_adamp"
    _closure_has_gradients = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, adam | {"delta": delta, "wd_ratio": wd_ratio, "nesterov": nesterov})

    def _update(self, group: Group, parameter: Any) -> None:
        grad, decay = parameter.grad, max(group["weight_decay"], 0)
        mean, divisor, size = _adam_terms(self._counted_state(parameter, "exp_avg", "exp_avg_sq"), grad, group)
        step = (grad.lerp(mean, group["betas"][0]) if group["nesterov"] else mean) / divisor
        for rows in (len(parameter), 1) if parameter.dim() > 1 else ():  # by channel, then as a whole
            weights, grads = (x.reshape(rows, -1) for x in (parameter, grad))
            weights, grads = (x / (x.norm(dim=1, keepdim=True) + group["eps"]) for x in (weights, grads))
            if (weights * grads).sum(1).abs().max() < group["delta"] / math.sqrt(weights.shape[1]):
                step -= (weights * (weights * step.reshape(rows, -1)).sum(1, keepdim=True)).reshape(step.shape)
                decay *= group["wd_ratio"]
                break
        parameter.mul_(1 - group["lr"] * decay).add_(step, alpha=-size)


class NpuFusedLamb(NpuFusedOptimizerBase):
    """You et al., 2020, with no correction of the moments."""

    __module__ = "torch_npu.optim.npu_fused_lamb"
    _closure_has_gradients = True
    _settings = ("adam", "use_global_grad_norm")

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, _checked({"weight_decay": weight_decay}, lr=lr, betas=betas, eps=eps))
        self.adam, self.use_global_grad_norm = adam, use_global_grad_norm

    def _fault_on_the_card(self) -> tuple[bool, str]:
        return self.use_global_grad_norm, "use_global_grad_norm=True raises AttributeError"

    def _prepare(self, parameters: list[Any]) -> None:
        if self.use_global_grad_norm:
            self.global_grad_norm = torch.nn.utils.get_total_norm([each.grad.float() for each in parameters])

    def _update(self, group: Group, parameter: Any) -> None:
        grad = parameter.grad / self.global_grad_norm.clamp(min=1) if self.use_global_grad_norm else parameter.grad
        mean, square = _moments(self._counted_state(parameter, "exp_avg", "exp_avg_sq"), grad, group["betas"])
        step = (mean / square.sqrt().add_(group["eps"])).add_(parameter, alpha=group["weight_decay"])
        if not self.adam:
            length, reach = parameter.norm().clamp_(max=_LARGEST_WEIGHT_NORM), step.norm()
            step *= torch.where((length == 0) | (reach == 0), 1, length / reach)
        parameter.add_(step, alpha=-group["lr"])


class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """Adam as BERT was trained: clipped gradients, a schedule, and no correction of the moments."""

    __module__ = "torch_npu.optim.npu_fused_bert_adam"
    _settings = ("max_grad_norm",)

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        _expect(warmup == -1 or 0 <= warmup < 1, "warmup", warmup)
        _expect(schedule in _SCHEDULES, "schedule parameter", schedule)
        for name, beta in (("b1", b1), ("b2", b2)):
            _expect(0 <= beta < 1, f"{name} parameter", beta)
        others = {"schedule": schedule, "warmup": warmup, "t_total": t_total, "b1": b1, "b2": b2}
        others |= {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, _checked(others, lr=lr, e=e))
        self.max_grad_norm = max_grad_norm

    def _fault_on_the_card(self) -> tuple[bool, str]:
        has_cosine = any(group["schedule"] == "warmup_cosine" and group["t_total"] != -1 for group in self.param_groups)
        return has_cosine, "warmup_cosine raises TypeError once the warm-up is over"

    def _prepare(self, parameters: list[Any]) -> None:
        for group in self.param_groups if self.max_grad_norm > 0 else ():
            for dtype in DTYPES:  # the card clips each of its buffers alone
                clip_gradients(
                    [each for each in self._with_gradients(group) if each.dtype == dtype], self.max_grad_norm
                )

    def _update(self, group: Group, parameter: Any) -> None:
        state, rate, warmup = self._counted_state(parameter, "exp_avg", "exp_avg_sq"), group["lr"], group["warmup"]
        mean, square = _moments(state, parameter.grad, (group["b1"], group["b2"]))
        if group["t_total"] != -1:
            done = (state["step"] - 1) / group["t_total"]
            rate *= done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
        parameter.mul_(1 - rate * max(group["weight_decay"], 0))
        parameter.addcdiv_(mean, square.sqrt().add_(group["e"]), value=-rate)


def _variance(optimizer: NpuFusedOptimizerBase, group: Group, parameter: Tensor, grad: Tensor) -> Tensor:
    wanted = {"square_avg": True, "momentum_buffer": group["momentum"] > 0, "grad_avg": group["centered"]}
    state = optimizer._counted_state(parameter, *filter(wanted.get, wanted))
    square = _average_square(state["square_avg"], grad, group["alpha"])
    if not group["centered"]:
        return square
    mean = state["grad_avg"].lerp_(grad, 1 - group["alpha"])
    return square.addcmul(mean, mean, value=-1)


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    __module__ = "torch_npu.optim.npu_fused_rmsprop"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        rates = _checked(lr=lr, eps=eps, momentum=momentum, weight_decay=weight_decay, alpha=alpha)
        super().__init__(params, rates | {"centered": centered})

    def _update(self, group: Group, parameter: Any) -> None:
        grad = _with_decay(group, parameter)
        step = grad / _variance(self, group, parameter, grad).sqrt().add_(group["eps"])
        if group["momentum"] > 0:
            step = self.state[parameter]["momentum_buffer"].mul_(group["momentum"]).add_(step)
        parameter.add_(step, alpha=-group["lr"])


class NpuFusedRMSpropTF(NpuFusedOptimizerBase):
    """RMSprop as TensorFlow has it: the average starts at one, and epsilon is under the root."""

    __module__ = "torch_npu.optim.npu_fused_rmsprop_tf"

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        switches = {"centered": centered, "decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        rates = _checked(lr=lr, eps=eps, momentum=momentum, weight_decay=weight_decay, alpha=alpha)
        super().__init__(params, rates | switches)

    def _update(self, group: Group, parameter: Any) -> None:
        state, rate = self.state[parameter], group["lr"]
        if not state:
            state["square_avg"] = torch.ones_like(parameter)
        if group["decoupled_decay"]:
            parameter.mul_(1 - group["weight_decay"])
        grad = parameter.grad if group["decoupled_decay"] else _with_decay(group, parameter)
        step = grad / (_variance(self, group, parameter, grad) + group["eps"]).sqrt_()
        if group["momentum"] > 0:
            inside, rate = (rate, 1) if group["lr_in_momentum"] else (1, rate)
            step = state["momentum_buffer"].mul_(group["momentum"]).add_(step, alpha=inside)
        parameter.add_(step, alpha=-rate)
