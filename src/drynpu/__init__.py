"""A dry run for the Ascend NPU. Importing this package changes nothing and does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from drynpu.errors import DrynpuError
from drynpu.version import __version__

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from os import PathLike

    from drynpu.determinism.invariance import Invariance

__all__ = ["DrynpuError", "__version__", "activate", "check_invariance"]


def activate(
    *,
    chip: str | None = None,
    devices: int | str | None = None,
    memory: int | str | None = None,
    torch_npu: str | None = None,
    recording: str | PathLike[str] | None = None,
    force: bool = False,
    allow: Iterable[str] = (),
) -> None:
    """Give this process and its children the `npu` device and the `torch_npu` package.

    Call it before or after `import torch`, but before libraries that look for a card on import. An
    argument that is left out comes from its `DRYNPU_*` variable. Raises `DrynpuError` with the cure.
    """
    # Imported late: pytest imports this package in every run, asked for or not.
    from drynpu import activation

    activation.activate(
        chip=chip, devices=devices, memory=memory, torch_npu=torch_npu, recording=recording, force=force, allow=allow
    )


def check_invariance(fn: Callable[..., Any], batch: Any) -> Invariance:
    """Run each sample alone and in several batches, on any device, and compare the bits.

    `batch` is a tensor, a tuple of positional arguments or a dict of keyword arguments, with the samples
    along dimension 0. The result is true if all agree; otherwise it names the first module and operator
    at which they do not.
    """
    from drynpu.determinism import invariance

    return invariance.check_invariance(fn, batch)
