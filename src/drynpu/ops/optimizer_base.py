"""What the fused optimizers share. The card joins the parameters into one buffer; here that waits until it is asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from drynpu.ops.call import Call
from drynpu.ops.combined import is_combined_tensor_valid, npu_combine_tensors

DTYPES = (torch.float32, torch.float16)
Group = dict[str, Any]


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    __module__ = "torch_npu.optim.npu_fused_optim_base"  # what a pickle names, so that it opens on a card
    is_fused_optimizer = True
    _closure_has_gradients = False
    _settings: tuple[str, ...] = ()  # attributes that are not in the groups

    def __init__(self, params: Any, default: dict[str, Any]) -> None:
        super().__init__(params, default)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._settings}

    def _with_gradients(self, group: Group) -> Iterator[Any]:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if not parameter.is_npu:
                raise RuntimeError(f"Expected NPU tensor, but a fused optimizer's parameter is on {parameter.device}")
            if parameter.dtype not in DTYPES:
                raise TypeError(
                    f"A fused optimizer's parameters must be either float32 or float16, but got {parameter.dtype}"
                )
            if parameter.grad.is_sparse:
                raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
            yield parameter

    def _trained(self) -> list[Any]:
        return [parameter for group in self.param_groups for parameter in self._with_gradients(group)]

    def _counted_state(self, parameter: Tensor, *zeros: str) -> dict[str, Any]:
        """The parameter's state, with this step counted."""
        state: dict[str, Any] = self.state[parameter]
        state["step"] = state.get("step", 0) + 1
        state.update({name: torch.zeros_like(parameter) for name in zeros if name not in state})
        return state

    def _compare_with_the_card(self, parameters: list[Any]) -> None:
        call = Call(type(self).__name__, {"is_nested": False})
        if not vars(self).get("_joined"):
            call.require_on_card(all(map(Tensor.is_contiguous, parameters)), "Tensors to combine must be contiguous")
            call.differs(*self._fault_on_the_card())
            self._joined = {id(parameter.grad): parameter.grad for parameter in parameters}
        call.differs(
            any(id(parameter.grad) not in self._joined for parameter in parameters),
            "only the gradient tensors of the first step are read, so clear them with the optimizer's zero_grad()",
        )

    def _fault_on_the_card(self) -> tuple[bool, str]:
        return False, ""

    def _prepare(self, parameters: list[Any]) -> None:
        """For what a step works out over all parameters."""

    def _update(self, group: Group, parameter: Any) -> None:
        raise NotImplementedError

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.set_grad_enabled(self._closure_has_gradients):
            loss = closure() if closure else None
        with torch.no_grad():
            self._compare_with_the_card(trained := self._trained())
            self._prepare(trained)
            for group in self.param_groups:
                for parameter in self._with_gradients(group):
                    self._update(group, parameter)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_gradients(self._trained(), max_norm, norm_type)

    def get_combined_params(self) -> list[Tensor | None]:
        """The float32 parameters as one tensor, and the float16 ones as another."""
        return self._combined("params", self._trained())

    def get_combined_grads(self) -> list[Tensor | None]:
        return self._combined("grads", [parameter.grad for parameter in self._trained()])

    def _combined(self, kind: str, tensors: list[Tensor]) -> list[Tensor | None]:
        buffers: list[Tensor | None] = vars(self).setdefault(f"{kind}_all_group_combined", [None] * len(DTYPES))
        for index, dtype in enumerate(DTYPES):
            own = [tensor for tensor in tensors if tensor.dtype == dtype]
            if not is_combined_tensor_valid(buffers[index], own):
                buffers[index] = npu_combine_tensors(own)
        return buffers


def clip_gradients(parameters: list[Any], max_norm: float, norm_type: float = 2) -> Tensor:
    total = torch.nn.utils.get_total_norm([parameter.grad.float() for parameter in parameters], norm_type)
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total
