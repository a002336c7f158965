"""Markers that turn deterministic algorithms on between two tensors, in the forward pass and in the backward."""

from __future__ import annotations

from typing import Any

import torch


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, on: bool) -> torch.Tensor:
        ctx.on = on
        torch.use_deterministic_algorithms(on)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.on)  # backward crosses the marker from its other side
        return grad, None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _Switch.apply(tensor, True)  # type: ignore[no-any-return, no-untyped-call]


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    return _Switch.apply(tensor, False)  # type: ignore[no-any-return, no-untyped-call]


# As on the card, torch.compile refuses them. torch._dynamo.forbid_in_graph does the same, but imports Dynamo.
for _marker in (enable_deterministic_with_backward, disable_deterministic_with_backward):
    _marker._dynamo_forbidden = True  # type: ignore[attr-defined]
