"""The fused LSTM and GRU cells, which torch calls on every accelerator and has no CPU kernel for.

They are written with differentiable operators, so autograd needs no backward of their own.
"""

from __future__ import annotations

import torch
from torch import Tensor

from drynpu.ops.call import Call
from drynpu.ops.registry import operator


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@operator("_thnn_fused_lstm_cell", None)
def lstm_cell(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(call.hidden_gates, call.hidden_bias) + _biased(call.input_gates, call.input_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cy = forget * call.cx + admit * candidate
    return emit * cy.tanh(), cy, torch.cat([admit, forget, candidate, emit], dim=1).detach()


@operator("_thnn_fused_gru_cell", None)
def gru_cell(call: Call) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(call.input_gates, call.input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(call.hidden_gates, call.hidden_bias).chunk(3, dim=1)
    reset, update = (hidden_reset + input_reset).sigmoid(), (hidden_update + input_update).sigmoid()
    new = (input_new + hidden_new * reset).tanh()
    return (call.hx - new) * update + new, torch.cat([reset, update, new, call.hx, hidden_new], dim=1).detach()
