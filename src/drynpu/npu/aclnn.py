"""`torch.npu.aclnn`, which stands where `torch.backends.cudnn` does in a CUDA script."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from drynpu.state.options import conv


def set_flags(_allow_hf32: bool | None = None) -> tuple[bool]:
    previous = conv.allow_hf32
    if _allow_hf32 is not None:
        conv.allow_hf32 = bool(_allow_hf32)
    return (previous,)


@contextmanager
def flags(allow_hf32: bool = True) -> Iterator[None]:
    previous = set_flags(allow_hf32)
    try:
        yield
    finally:
        set_flags(*previous)


class AclnnModule(ModuleType):
    @property
    def allow_hf32(self) -> bool:
        return conv.allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, value: bool) -> None:
        conv.allow_hf32 = bool(value)
