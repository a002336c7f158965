"""Each card's random state. Setters wait for initialisation, so that seeding does not start the device."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from drynpu.state.devices import DeviceLike, _get_device_index, device_count
from drynpu.state.lifecycle import _lazy_call, _lazy_init, state


def _get_generator(device: DeviceLike = None) -> torch.Generator:
    _lazy_init()
    if isinstance(device, str | torch.device):
        device = torch.device(device).index  # the card does not look at the device's type either
    return state.default_generators[_get_device_index(device, optional=True)]


def get_rng_state(device: int | str | torch.device = "npu") -> torch.Tensor:
    return _get_generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(card) for card in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: int | str | torch.device = "npu") -> None:
    if not state.initialized:
        new_state = new_state.clone(memory_format=torch.contiguous_format)
    _lazy_call(lambda: _get_generator(device).set_state(new_state))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for card, new_state in enumerate(new_states):
        set_rng_state(new_state, card)


def manual_seed(seed: int) -> None:
    seed = int(seed)
    _lazy_call(lambda: _get_generator().manual_seed(seed))


def manual_seed_all(seed: int) -> None:
    seed = int(seed)
    _lazy_call(lambda: _seed_every_card(seed))


def seed() -> None:
    _lazy_call(lambda: _get_generator().seed())


def seed_all() -> None:
    _lazy_call(lambda: _seed_every_card(_get_generator(0).seed()))


def initial_seed() -> int:
    return _get_generator().initial_seed()


def _seed_every_card(seed: int) -> None:
    for generator in state.default_generators:
        generator.manual_seed(seed)


def _get_rng_state_offset(device: int | str | torch.device = "npu") -> int:
    return _get_generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: int | str | torch.device = "npu") -> None:
    _lazy_call(lambda: _get_generator(device).set_offset(offset))
