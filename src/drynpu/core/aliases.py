"""Zero-copy passage between a card and the host, for code that only takes CPU tensors.

An alias shares memory with its source and keeps it alive. It has no autograd history, and does not
follow if the source's storage is resized.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from drynpu import core


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors on the memory of dense npu tensors."""
    return core.native.host_aliases(tensors) if tensors else []


def on_card(tensors: Sequence[torch.Tensor], card: int) -> list[torch.Tensor]:
    """npu tensors on the memory of CPU tensors. Memory that is not yet a card's is charged to `card`."""
    return core.native.card_aliases(tensors, card) if tensors else []
