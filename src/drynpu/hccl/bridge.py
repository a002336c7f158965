"""The Python side of `core/native/c10d`, which is built when the first group is made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from drynpu.core import Bridge
from drynpu.core.untraced import untraced
from drynpu.native_build import NativeLibrary

Handle = Any  # a c10d.Work in the form that operators take

_native = Bridge("drynpu_hccl")


def backend_library() -> NativeLibrary:
    return NativeLibrary("hccl", Path(__file__).parents[1] / "core/native/c10d")


@cache
def load(issue: Callable[..., Handle]) -> torch.library.Library:
    """From here on, every call to a backend arrives at `issue`."""
    backend_library().load()
    library = torch.library.Library("drynpu_hccl", "IMPL")
    library.impl("issue", untraced(issue), "CompositeImplicitAutograd")
    return library


def new_backend(number: int, store: dist.Store, rank: int, size: int) -> Any:
    # Only a group can hand a backend to Python, so it passes through a spare one.
    carrier = dist.ProcessGroup(store, rank, size)
    _native.attach_backend(carrier.boxed(), number)
    return carrier._get_backend(torch.device("npu"))


def new_promise(
    results: Sequence[Tensor] = (), card: int = -1, stream: int = 0, batch: Handle = None
) -> tuple[Handle, Handle]:
    """A promise to complete, and the work that waits for it and for the earlier calls on its `stream`.

    With a `card`, whatever waits for that card waits for the promise too.
    """
    promise, work = _native.new_promise(results, card, stream, batch)
    return promise, work


def complete(promise: Handle, error: str | None, report_if_unseen: bool = False) -> None:
    """Runs the callbacks of the work's future, and wakes whoever waits."""
    _native.complete(promise, error, report_if_unseen)
