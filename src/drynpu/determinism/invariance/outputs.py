"""Compares everything that a function returns for a sample alone with what it returns for a batch."""

from __future__ import annotations

import enum
import math
import numbers
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

WHOLE = "output"
_DEEPEST = 32  # objects inside objects
# Compared with ==, and not looked into.
_ATOMS = (
    *(types.NoneType, numbers.Number, str, bytes, enum.Enum, type, types.FunctionType, types.BuiltinFunctionType),
    *(types.ModuleType, torch.dtype, torch.device, torch.layout, torch.nn.Module),
)


class Place(NamedTuple):
    """Of a sample in a batch."""

    position: int
    count: int  # type: ignore[assignment]


_ALONE = Place(0, 1)


class Difference(NamedTuple):
    output: str
    gap: float
    alone: Any


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # the outputs that could not be compared, and why
    has_samples: bool = False


class _Opaque(NamedTuple):
    why: str


class _Fields(dict[str, Any]):
    """An object's attributes."""


def snapshot(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """A copy, made of dicts, lists, dense host tensors and atoms: the next run may write to the original."""
    if isinstance(value, Tensor):
        return _dense(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        return _from_array(value.__array__(), outer)
    if isinstance(value, torch.Size):  # it describes a tensor, and grows with the batch
        return len(value)
    if isinstance(value, _ATOMS):
        return value
    if id(value) in outer:  # compared where it was first met
        return None
    if len(outer) > _DEEPEST:
        return _Opaque(f"it lies more than {_DEEPEST} objects deep")
    outer = (*outer, id(value))
    if isinstance(value, Mapping):
        return {key: snapshot(item, outer) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [snapshot(item, outer) for item in value]
    kinds = type(value).__mro__[:-1]
    if not all(map(_keeps_only_attributes, kinds)):
        return _Opaque(f"it is a {type(value).__name__}")
    slots = (
        name for kind in kinds for name, each in vars(kind).items() if isinstance(each, types.MemberDescriptorType)
    )
    names = dict.fromkeys([*getattr(value, "__dict__", ()), *slots])
    return _Fields({name: snapshot(getattr(value, name, None), outer) for name in names if name != "__dict__"})


def _keeps_only_attributes(kind: type) -> bool:
    """A class that is written in C may hold more."""
    is_in_c = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) or "__module__" not in vars(kind)
    return not is_in_c or kind in (types.SimpleNamespace, Generic)


def _dense(tensor: Tensor) -> Any:
    if tensor.is_nested:
        return [_dense(part) for part in tensor.unbind()]
    if tensor.is_meta:
        return _Opaque("it is a meta tensor")
    copy = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach()
    copy = copy.cpu().to_dense() if copy.layout != torch.strided else copy.to("cpu", copy=True)
    return copy.resolve_conj().resolve_neg()


def _from_array(array: Any, outer: tuple[int, ...]) -> Any:
    try:
        return torch.from_numpy(array.copy())
    except (TypeError, ValueError):  # of strings or objects
        return (
            _Opaque(f"it is an array of {array.dtype}") if array.dtype.kind in "fc" else snapshot(array.tolist(), outer)
        )


def compare(alone: Any, together: Any, place: Place, path: str = WHOLE, found: Comparison | None = None) -> Comparison:
    """Of two snapshots. An output with no part for each sample has to be the same as a whole."""
    found = found or Comparison()
    if opaque := next((each for each in (alone, together) if isinstance(each, _Opaque)), None):
        found.obstacles.append(f"{path}: {opaque.why}")
    elif isinstance(alone, Tensor) and isinstance(together, Tensor):
        _compare_tensors(alone, together, place, path, found)
    elif isinstance(alone, dict) and isinstance(together, dict) and alone.keys() == together.keys():
        for key in alone:
            name = f"{path}.{key}" if isinstance(alone, _Fields) else f"{path}[{key!r}]"
            compare(alone[key], together[key], place, name, found)
    elif isinstance(alone, list) and isinstance(together, list) and len(alone) == len(together):
        for index, pair in enumerate(zip(alone, together, strict=True)):
            compare(*pair, place, f"{path}[{index}]", found)
    elif isinstance(alone, list) and isinstance(together, list) and len(alone) * place.count == len(together):
        found.has_samples = True
        compare(alone, together[place.position * len(alone) :][: len(alone)], _ALONE, path, found)
    elif place != _ALONE and any(isinstance(each, dict | list | Tensor) for each in (alone, together)):
        found.obstacles.append(f"{path}: it has other parts alone than in a batch of {place.count}")
    elif type(alone) is not type(together) or isinstance(alone, dict | list) or repr(alone) != repr(together):
        are_numbers = all(isinstance(each, numbers.Complex) for each in (alone, together))
        found.differences.append(Difference(path, float(abs(alone - together)) if are_numbers else math.inf, alone))
    return found


def _compare_tensors(alone: Tensor, together: Tensor, place: Place, path: str, found: Comparison) -> None:
    candidates = shares(alone, together, place)
    found.has_samples |= bool(candidates)
    if not candidates and alone.shape == together.shape:
        candidates = [together]
    if not candidates and place != _ALONE and (alone.numel() or together.numel()):
        shapes = f"{list(alone.shape)} alone and {list(together.shape)} in a batch of {place.count}"
        found.obstacles.append(f"{path}: its shape is {shapes}")
    elif (alone.numel() or together.numel()) and not any(same_bits(alone, share) for share in candidates):
        gap = min((_gap(alone, share) for share in candidates), default=math.inf)
        found.differences.append(Difference(path, gap, alone))


def shares(alone: Tensor, together: Tensor, place: Place) -> list[Tensor]:
    """Where in `together` the sample's values may lie: the batch can be folded into one dimension."""
    position, count = place
    if together.numel() != alone.numel() * count or not alone.numel():
        return []
    found = []
    for dim, length in enumerate(together.shape):
        if length % count == 0 and (alone.dim() != together.dim() or length != alone.shape[dim]):
            found.append(together.unflatten(dim, (count, -1)).select(dim, position))
            found.append(together.unflatten(dim, (-1, count)).select(dim + 1, position))
    return found or [together.reshape(count, -1)[position]]


def bits(tensor: Tensor) -> Tensor:
    """The bytes of each value, along a new last dimension. One NaN is like another."""
    if tensor.is_floating_point() and tensor.itemsize > 1:
        tensor = tensor.masked_fill(tensor.isnan(), math.nan)
    return (
        tensor.flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .view(*tensor.shape, tensor.itemsize)
    )


def same_bits(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one).flatten(), bits(other).flatten())


def _gap(one: Tensor, other: Tensor) -> float:
    one, other = (tensor.flatten().to(torch.complex128) for tensor in (one, other))
    same = (one == other) | (one.isnan() & other.isnan())
    return float((one - other).abs().masked_fill(same, 0).nan_to_num(math.inf, math.inf).max())
