"""Replays a random operator on the card, for activation checkpointing inside a compiled function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from drynpu.compile.opaque import HOST, card_of, tensors_in
from drynpu.state.random import _get_generator

_STATE_BYTES = 16


def generator_for(args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that a call draws from, if it is a card's."""
    device = kwargs.get("device")
    if device is not None:
        return _get_generator(device) if torch.device(device).type == "npu" else None
    cards = [*(kwargs.get("npu_cards") or ()), *map(card_of, tensors_in(args))]
    return next((_get_generator(card) for card in cards if card != HOST), None)


def padded_state(generator: torch.Generator) -> Tensor:
    """As long as the CPU's, which is what torch tells the compiler to expect."""
    with _disable_current_modes():
        state = torch.zeros_like(torch.get_rng_state())
        state[:_STATE_BYTES] = generator.get_state()
    return state


def replay(generator: torch.Generator, state: Tensor, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    current = generator.get_state()
    generator.set_state(state[:_STATE_BYTES])
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(current)
