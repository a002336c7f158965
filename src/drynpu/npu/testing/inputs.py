"""Random inputs in pairs, one on the host and one on the card, and the vendor's small helpers."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drynpu.state.devices import set_device

_AS_CREATED = -1


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    set_device(get_npu_device())
    return get_npu_device()


def _pair(values: Any, npu_format: int, device: Any) -> tuple[Tensor, Tensor]:
    on_host = torch.from_numpy(values)
    on_card = on_host.to(get_npu_device() if device is None else device)
    return on_host, on_card if npu_format == _AS_CREATED else torch.ops.npu.npu_format_cast(on_card, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[Tensor, Tensor]:
    """`item` is a numpy dtype, a format and a shape."""
    dtype, npu_format, shape = item[:3]
    return _pair(np.random.uniform(minValue, maxValue, shape).astype(dtype), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = _AS_CREATED,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> tuple[Tensor, Tensor]:
    """Any dtype but bool, float16 and float32 gives int32."""
    values: Any
    if float_type := {torch.float16: np.float16, torch.float32: np.float32}.get(dtype):
        values = np.random.uniform(min_value, max_value, shape).astype(float_type)
    elif dtype == torch.bool:
        values = np.random.randint(0, 2, shape).astype(bool)
    else:
        values = np.random.randint(min_value, max_value + 1, shape).astype(np.int32)
    if no_zero:
        values[values == 0] = 1
    return _pair(values, npu_format if float_type else _AS_CREATED, device)


def test_2args_broadcast(fn: Callable[[Tensor, Tensor], Tensor]) -> list[list[Any]]:
    """The host's and the card's result of `fn`, for two pairs of shapes that broadcast."""
    results = []
    for shapes in [(2, 3, 4, 5), (1, 1, 1)], [(2, 3, 4, 5), (4, 5)]:
        pairs = [create_common_tensor((np.float32, _AS_CREATED, shape), 0, 1) for shape in shapes]
        results.append([fn(*operands).cpu().numpy() for operands in zip(*pairs, strict=True)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it where it is imported


@contextmanager
def freeze_rng_state() -> Iterator[None]:
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


def iter_indices(tensor: Tensor) -> Iterable[Any]:
    if tensor.dim() < 2:
        return range(len(tensor) if tensor.dim() else 0)
    return itertools.product(*map(range, tensor.shape))


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    seen = {event.key.replace("cached_", "") for event in prof.key_averages()}
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())
