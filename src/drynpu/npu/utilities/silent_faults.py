"""The first silent-fault detector's entry points. With the CANN release that we follow, the vendor's do nothing too."""

import torch


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    pass


def register_asd_hook(x: torch.Tensor | None, weight: torch.Tensor) -> None:
    pass
