"""The fused LSTM and GRU cells, which torch calls on every accelerator and has no CPU kernel for.

They are written with differentiable operators, so autograd needs no backward of their own.
"""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.device.kernel_scope import one_kernel

_library = torch.library.Library("aten", "IMPL")


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(hidden_gates, hidden_bias) + _biased(input_gates, input_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cy = forget * cx + admit * candidate
    return emit * cy.tanh(), cy, torch.cat([admit, forget, candidate, emit], dim=1).detach()


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, update = (hidden_reset + input_reset).sigmoid(), (hidden_update + input_update).sigmoid()
    new = (input_new + hidden_new * reset).tanh()
    return (hx - new) * update + new, torch.cat([reset, update, new, hx, hidden_new], dim=1).detach()


def register() -> None:
    for name, kernel in (("_thnn_fused_lstm_cell", _lstm_cell), ("_thnn_fused_gru_cell", _gru_cell)):
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _library.impl(name, one_kernel(kernel), key)
