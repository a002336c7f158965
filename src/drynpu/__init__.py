"""A dry run for the Ascend NPU. Importing this package changes nothing and does not import torch."""

from __future__ import annotations

from drynpu.errors import DrynpuError

__all__ = ["DrynpuError", "__version__", "activate"]
__version__ = "0.1.0"


def activate(
    *,
    chip: str | None = None,
    devices: int | str | None = None,
    memory: int | str | None = None,
    force: bool = False,
) -> None:
    """Give this process and its children the `npu` device and the `torch_npu` package.

    Call it before or after `import torch`, but before libraries that look for a card on import. An
    argument that is left out comes from its `DRYNPU_*` variable. Raises `DrynpuError` with the cure.
    """
    # Imported late: pytest imports this package in every run, asked for or not.
    from drynpu import activation

    activation.activate(chip=chip, devices=devices, memory=memory, force=force)
