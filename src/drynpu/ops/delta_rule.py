"""The gated delta rule, a linear attention. For each token and head, with a state S of [Dv, Dk]:

S = exp(g) * S;  S += beta * (v - S k) k^T;  result = scale * S q
"""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from drynpu.ops.blocks import slices
from drynpu.ops.call import Call, Out, like
from drynpu.ops.registry import operator

_BFLOAT16 = (torch.bfloat16,)
_CHUNK = 64


def _check(call: Call, state: str) -> Out:
    call.require(call.value.dim() == 3, "value dim should be 3")
    call.expect("query", _BFLOAT16, ranks=(3,))
    (tokens, key_heads, key_width), (_, heads, width) = call.query.shape, call.value.shape
    call.expect("key", _BFLOAT16, call.query.shape)
    call.expect("value", _BFLOAT16, (tokens, heads, width))
    if not key_heads or heads % key_heads:
        call.fail(f"the {heads} heads of value must be a multiple of the {key_heads} of key")
    call.expect(state, _BFLOAT16, (*getattr(call, state).shape[:1], heads, width, key_width))
    call.expect("beta", _BFLOAT16, (tokens, heads))
    call.expect("g", (torch.float32,), (tokens, heads))
    call.expect_index("actual_seq_lengths", torch.int32, ranks=(1,))
    return like(call.value)


def _sequences(call: Call) -> list[slice]:
    lengths = call.actual_seq_lengths.tolist()
    if min(lengths, default=0) < 0 or sum(lengths) > len(call.query):
        call.fail(f"actual_seq_lengths must be lengths that sum to the {len(call.query)} tokens, but got {lengths}")
    return [slice(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]


def _operands(call: Call, tokens: slice | Tensor) -> tuple[Tensor, ...]:
    """The scaled query, key, value, beta and g of some tokens, each [tokens, heads, width] in float32."""
    value = call.value[tokens].float()
    share = value.shape[1] // call.key.shape[1]
    query, key = (x[tokens].float().repeat_interleave(share, 1) for x in (call.query, call.key))
    beta = value.new_ones(value.shape[:2]) if call.beta is None else call.beta[tokens].float()
    g = value.new_zeros(value.shape[:2]) if call.g is None else call.g[tokens].float()
    return query if call.scale is None else query * call.scale, key, value, beta[..., None], g[..., None]


def _plan_recurrent(call: Call) -> list[Out]:
    call.require(call.given("scale"), "scale cannot be empty")
    call.needs("actual_seq_lengths", "ssm_state_indices")
    out = _check(call, "state")
    call.expect_index("ssm_state_indices", torch.int32, out.shape[:1])
    call.expect_index("num_accepted_tokens", torch.int32, call.actual_seq_lengths.shape)
    call.expect("gk", (torch.float32,), (*out.shape[:2], call.key.shape[2]))
    return [out]


def _recur(call: Call, states: Tensor) -> Tensor:
    """All sequences take a step together. Each starts from the state of its last accepted token."""
    out, sequences = torch.zeros_like(call.value), _sequences(call)
    accepted = [1] * len(sequences) if call.num_accepted_tokens is None else call.num_accepted_tokens.tolist()
    running = [(each, count) for each, count in zip(sequences, accepted, strict=True) if each.stop > each.start]
    if not running:
        return out
    if not all(0 < count <= each.stop - each.start for each, count in running):
        call.fail(f"num_accepted_tokens must be from 1 to each sequence's length, but got {accepted}")
    slots = call.ssm_state_indices.long()
    call.expect_within("ssm_state_indices", slots[: sequences[-1].stop], 0, len(states))
    running.sort(key=lambda pair: pair[0].start - pair[0].stop)  # the longest first
    call.documented("the longest sequence", running[0][0].stop - running[0][0].start, range(1, 9))
    state = states[slots[[each.start + count - 1 for each, count in running]]].float()
    for step in range(running[0][0].stop - running[0][0].start):
        places = [each.start + step for each, _ in running if each.start + step < each.stop]
        tokens, state = torch.tensor(places, device=call.device), state[: len(places)]
        query, key, value, beta, g = _operands(call, tokens)
        state *= (g if call.gk is None else g + call.gk[tokens]).exp()[:, :, None]
        error = beta * (value - (state @ key[..., None])[..., 0])
        state.addcmul_(error[..., None], key[:, :, None])
        out[tokens] = (state @ query[..., None])[..., 0].to(out.dtype)
        states[slots[tokens]] = state.to(states.dtype)
    return out


@operator(
    "npu_recurrent_gated_delta_rule",
    _plan_recurrent,
    limits="bfloat16. Writes each token's state to its row of `state`, in place",
)
def recurrent(call: Call) -> Tensor:
    return _recur(call, call.state)


@operator("npu_recurrent_gated_delta_rule_functional", lambda call: [*_plan_recurrent(call), like(call.state)])
def recurrent_functional(call: Call) -> list[Tensor]:
    states = call.state.clone()
    return [_recur(call, states), states]


def _plan_chunked(call: Call) -> list[Out]:
    call.require(call.value.numel() > 0, "value cannot be empty")
    for name in ("beta", "initial_state", "actual_seq_lengths"):
        call.require(call.given(name), f"{name} cannot be empty")
    out = _check(call, "initial_state")
    call.expect_index("actual_seq_lengths", torch.int32, call.initial_state.shape[:1])
    call.documented("the number of heads", out.shape[1], range(1, 65))
    for name in ("key", "value"):
        call.documented(f"the head size of {name}", getattr(call, name).shape[2], range(1, 129))
    return [out, like(call.initial_state)]


def _advance(state: Tensor, query: Tensor, key: Tensor, value: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """Takes `state` through a chunk of [heads, tokens, width], with matmuls in place of a step for each token."""
    total = g.cumsum(1)
    since_start, between = total.exp(), (total - total.mT).tril_().exp_().tril_()
    overlaps = (beta * key) @ key.mT * between
    errors = beta * (value - since_start * key @ state.mT)
    for token in range(1, errors.shape[1]):  # each error changes what the later tokens read
        errors[:, token, None] -= overlaps[:, token, None, :token] @ errors[:, :token]
    result = since_start * query @ state.mT + (query @ key.mT * between) @ errors
    state.mul_(since_start[:, -1:]).add_(errors.mT @ (key * between[:, -1, :, None]))
    return result


@operator("npu_chunk_gated_delta_rule", _plan_chunked, limits="bfloat16. `actual_seq_lengths` is lengths, not totals")
def chunked(call: Call) -> list[Tensor]:
    out, states = call.allocate(zeroed=True)[0], call.initial_state.to(torch.float32, copy=True)
    for state, sequence in zip(states, _sequences(call), strict=True):
        for part in slices(sequence.stop - sequence.start, _CHUNK):
            tokens = slice(sequence.start + part.start, sequence.start + part.stop)
            out[tokens] = _advance(state, *(x.transpose(0, 1) for x in _operands(call, tokens))).transpose(0, 1)
    return [out, states]
