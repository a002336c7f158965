"""RMS and layer norms, over as many trailing axes as gamma has."""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.blocks import blocks, in_float32
from drynpu.ops.call import FLOATS, UP_TO_8D, Call, Out, like
from drynpu.ops.registry import Backward, operator


def _statistic(call: Call, name: str, gamma_dtypes: tuple[torch.dtype, ...]) -> Out:
    """Checks the input and gamma, and describes one float32 number a row."""
    x = getattr(call, name)
    call.expect(name, FLOATS, ranks=UP_TO_8D)
    call.expect("gamma", gamma_dtypes, ranks=range(1, x.dim() + 1))
    rank = call.gamma.dim()
    call.expect("gamma", gamma_dtypes, x.shape[-rank:])
    return Out((*x.shape[:-rank], *[1] * rank), torch.float32)


def _row_mean(values: Tensor, gamma: Tensor) -> Tensor:
    return values.mean(tuple(range(-gamma.dim(), 0)), keepdim=True)


def _sum_of_rows(values: Tensor, gamma: Tensor) -> Tensor:
    return values.sum(tuple(range(values.dim() - gamma.dim()))) if values.dim() > gamma.dim() else values.clone()


def _normalise(x: Tensor, gamma: Tensor, epsilon: float, y: Tensor, rstd: Tensor) -> None:
    for block, result in in_float32(y, gamma.dim()):
        rows = x[block].float()
        factor = torch.rsqrt(_row_mean(torch.mul(rows, rows, out=result), gamma).add_(epsilon), out=rstd[block])
        torch.mul(rows, factor, out=result).mul_(gamma)


def rms_normalised(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    """For a float32 `x`, and not rounded."""
    return (x * _row_mean(x * x, gamma).add_(epsilon).rsqrt_()).mul_(gamma)


def _plan_rms_norm(call: Call) -> list[Out]:
    return [like(call.self), _statistic(call, "self", (call.self.dtype, torch.float32))]


def _rms_norm_gradients(call: Call, dy: Tensor) -> dict[str, Tensor | None]:
    dx, dgamma = torch.ops.npu.npu_rms_norm_backward(dy, call.self, call.gamma, call.results[1])
    return {"self": dx, "gamma": dgamma}


@operator(
    "npu_rms_norm",
    _plan_rms_norm,
    backward=Backward(_rms_norm_gradients, saves=("self", "gamma", 1)),
    limits="`gamma` has the input's trailing shape, and its dtype or float32",
)
def rms_norm(call: Call) -> list[Tensor]:
    y, rstd = call.allocate()
    _normalise(call.self, call.gamma.float(), call.epsilon, y, rstd)
    return [y, rstd]


def _plan_rms_norm_backward(call: Call) -> list[Out]:
    y, rstd = _plan_rms_norm(call)
    call.expect_like("dy", call.self)
    call.expect("rstd", (torch.float32,), rstd.shape, rstd.shape[: -call.gamma.dim()])
    return [y, like(call.gamma, torch.float32)]


@operator("npu_rms_norm_backward", _plan_rms_norm_backward, limits="The gradient of `gamma` is float32")
def rms_norm_backward(call: Call) -> list[Tensor]:
    dx, dgamma = call.allocate()
    dgamma.zero_()
    gamma = call.gamma.float()
    rstd = call.rstd.reshape(*call.self.shape[: -gamma.dim()], *[1] * gamma.dim())
    for block in blocks(dx.shape, gamma.dim()):
        dy, normal = call.dy[block].float(), call.self[block].float() * rstd[block]
        product = dy * normal
        dgamma += _sum_of_rows(product, gamma)
        along = _row_mean(product.mul_(gamma), gamma)
        dx[block] = (dy * gamma).sub_(normal.mul_(along)).mul_(rstd[block])
    return [dx, dgamma]


@operator(
    "npu_gemma_rms_norm",
    lambda call: [like(call.self), _statistic(call, "self", (call.self.dtype,))],
    limits="Scales by `1 + gamma`; one dtype throughout",
)
def gemma_rms_norm(call: Call) -> list[Tensor]:
    y, rstd = call.allocate()
    _normalise(call.self, call.gamma.float() + 1, call.epsilon, y, rstd)
    return [y, rstd]


def _plan_add_rms_norm(call: Call) -> list[Out]:
    rstd = _statistic(call, "x1", (call.x1.dtype,))
    call.expect_like("x2", call.x1)
    return [like(call.x1), rstd, like(call.x1)]


@operator("npu_add_rms_norm", _plan_add_rms_norm, limits="One dtype throughout; `x1` and `x2` have one shape")
def add_rms_norm(call: Call) -> list[Tensor]:
    y, rstd, total = call.allocate()
    torch.add(call.x1, call.x2, out=total)
    _normalise(total, call.gamma.float(), call.epsilon, y, rstd)
    return [y, rstd, total]


def _layer_statistic(call: Call) -> Out:
    shape = _statistic(call, "x1", FLOATS).shape
    call.expect("x2", FLOATS, call.x1.shape)
    return Out(shape[: len(shape) - call.gamma.dim() + 1], torch.float32)


def _plan_add_layer_norm(call: Call) -> list[Out]:
    statistic = _layer_statistic(call)
    call.expect_like("beta", call.gamma)
    y = like(call.x1, call.x1.dtype if call.x1.dtype == call.x2.dtype else torch.float32)
    return [y, statistic, statistic, y]


def _add_layer_norm_gradients(call: Call, dy: Tensor | None, dsum: Tensor | None) -> dict[str, Tensor | None]:
    _, mean, rstd, _ = call.results
    found = torch.ops.npu.npu_add_layer_norm_backward(dy, call.x1, call.x2, rstd, mean, call.gamma, dsum)
    return dict(zip(("x1", "x2", "gamma", "beta"), found, strict=True))


@operator(
    "npu_add_layer_norm",
    _plan_add_layer_norm,
    backward=Backward(_add_layer_norm_gradients, saves=("x1", "x2", "gamma", 1, 2), differentiable=(0, 3)),
    limits="The sum is returned even without `additional_output`, where the card leaves it unwritten",
)
def add_layer_norm(call: Call) -> list[Tensor]:
    total = call.x1.float() + call.x2.float()
    y, mean, rstd = torch.native_layer_norm(
        total, call.gamma.shape, call.gamma.float(), call.beta.float(), call.epsilon
    )
    shape = call.results[1].shape
    return [y, mean.view(shape), rstd.view(shape), total]


def _plan_add_layer_norm_backward(call: Call) -> list[Out]:
    statistic = _layer_statistic(call)
    for name in ("mean", "rstd"):
        call.expect(name, (torch.float32,), statistic.shape)
    for name in ("dy_opt", "dsum_opt"):
        call.expect(name, FLOATS, call.x1.shape)
    return [like(call.x1), like(call.x1), like(call.gamma, torch.float32), like(call.gamma, torch.float32)]


@operator("npu_add_layer_norm_backward", _plan_add_layer_norm_backward)
def add_layer_norm_backward(call: Call) -> list[Tensor]:
    gamma = call.gamma.float()
    mean, rstd = (row.reshape(*row.shape, *[1] * (gamma.dim() - 1)) for row in (call.mean, call.rstd))
    normal = (call.x1.float() + call.x2.float() - mean) * rstd
    dy = torch.zeros_like(normal) if call.dy_opt is None else call.dy_opt.float()
    dnormal = dy * gamma
    dx = (dnormal - _row_mean(dnormal, gamma) - normal * _row_mean(dnormal * normal, gamma)) * rstd
    if call.dsum_opt is not None:
        dx += call.dsum_opt
    return [dx, dx.clone(), _sum_of_rows(dy * normal, gamma), _sum_of_rows(dy, gamma)]
