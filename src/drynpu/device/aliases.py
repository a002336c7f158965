"""Zero-copy passage between a card and the host, for code that only takes CPU tensors.

An alias shares memory with its source and keeps it alive. It has no autograd history, and does not
follow if the source's storage is resized.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors on the memory of dense npu tensors."""
    aliases: list[torch.Tensor] = torch.ops.drynpu.host_aliases.default(tensors) if tensors else []
    return aliases


def on_card(tensors: Sequence[torch.Tensor], card: int) -> list[torch.Tensor]:
    """npu tensors on the memory of CPU tensors. Memory that is not yet a card's is charged to `card`."""
    aliases: list[torch.Tensor] = torch.ops.drynpu.card_aliases.default(tensors, card) if tensors else []
    return aliases
