"""Writes a value as the Python source that makes it, where that is short enough to read."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import inspect
import json
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from drynpu.consistency.worker import fixtures

_MAX_ITEMS, _MAX_DEPTH = 64, 5
_SPELT_OUT, _MAX_ELEMENTS = 16, 4096
_SOURCES = ("torch", "builtins", "operator", "_operator", "math", "typing", "collections", "functools", "sympy")


class Unwritable(Exception):
    pass


def literal(value: Any) -> str | None:
    """For plain data alone."""
    try:
        return _written(value, 0, plain=True)
    except Exception:
        return None


def source_of(value: Any) -> str | None:
    """Also for tensors, which it puts on `device_type`, and for what can be imported or built from fields.

    Anything else is stood in for by a fixture of its class.
    """
    try:
        text = _written(value, 0, plain=False)
    except Exception:
        return None
    return text if len(text) < 600 else None


def _written(value: Any, depth: int, plain: bool) -> str:
    def each(items: Any) -> list[str]:
        if depth > _MAX_DEPTH or len(items) > _MAX_ITEMS:
            raise Unwritable
        return [_written(item, depth + 1, plain) for item in items]

    kind = type(value)
    if kind is str:
        return json.dumps(value, ensure_ascii=False) if value.replace("\n", "").isprintable() else repr(value)
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if kind in (type(None), bool, int, float, complex, bytes, range, slice, type(...), torch.Size, datetime.timedelta):
        return repr(value)
    if kind in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
        return str(value)
    if kind is torch.device:
        return f'torch.device("{value}")' if plain or value.type != "cpu" else "torch.device(device_type)"
    if kind is list:
        return f"[{', '.join(each(value))}]"
    if kind is tuple:
        return f"({', '.join(each(value))}{',' * (len(value) == 1)})"
    if kind in (set, frozenset):
        return f"{{{', '.join(sorted(each(value)))}}}" if value else "set()"
    if kind is dict or (kind is collections.OrderedDict and not plain):
        return f"{{{', '.join(map('{}: {}'.format, each(value), each(value.values())))}}}"
    if plain:
        raise Unwritable
    try:
        return _built(value, each)
    except Exception:
        if stand_ins := next(filter(None, map(fixtures.of_class, kind.__mro__[:-1])), None):
            return stand_ins[0]
        raise


def _built(value: Any, each: Callable[[Any], list[str]]) -> str:
    kind = type(value)
    if kind is torch.Tensor:
        return _tensor(value)
    if kind is torch.nn.Parameter:
        return f"torch.nn.Parameter({_tensor(value.detach())}{', requires_grad=False' * (not value.requires_grad)})"
    if isinstance(value, enum.Enum):
        return f"{name_of(kind)}.{value.name}"
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{value}"
    if kind.__module__.startswith("sympy") and not inspect.isclass(value):
        return _symbolic(value, each)
    if hasattr(kind, "_fields") or dataclasses.is_dataclass(kind):
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(value) if field.init]
        return f"{name_of(kind)}({', '.join(map('{}={}'.format, names, each([getattr(value, n) for n in names])))})"
    if isinstance(value, torch.nn.Module) and not list(value.children()) and kind.__module__.startswith("torch.nn."):
        return f"{name_of(kind)}({value.extra_repr()}).to(device_type)"
    return name_of(value)


def _symbolic(value: Any, each: Callable[[Any], list[str]]) -> str:
    if value.is_Symbol:
        assumed = [f", {name}=True" for name in ("integer", "positive") if getattr(value, f"is_{name}")]
        return f'sympy.Symbol("{value.name}"{"".join(assumed)})'
    if value.is_Integer or not value.args:
        return f"sympy.Integer({value})" if value.is_Integer else f"sympy.sympify({str(value)!r})"
    return f"{name_of(type(value))}({', '.join(each(value.args))})"


def name_of(value: Any) -> str:
    """The shortest dotted name of a class or function."""
    home, name = getattr(value, "__module__", None) or "torch", getattr(value, "__name__", "")
    parts = home.removeprefix("_").split(".")
    if parts[0] in _SOURCES:
        for module in [".".join(parts[:count]) for count in range(1, len(parts) + 1)] + ["torch.nn.functional"]:
            if vars(sys.modules.get(module, Unwritable)).get(name) is value:
                return name if module == "builtins" else f"{module}.{name}"
        outer, _, inner = getattr(value, "__qualname__", "").rpartition(".")
        if getattr(getattr(sys.modules[home], outer, None), inner, None) is value:
            return f"{home}.{outer}.{inner}"
    raise Unwritable


def _tensor(tensor: torch.Tensor) -> str:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.numel() > _MAX_ELEMENTS:
        raise Unwritable
    host = tensor.detach().cpu()
    # A card has no float64, and a test's choice of it says nothing about the API.
    dtype = {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(host.dtype, host.dtype)
    is_usual = dtype in (torch.float32, torch.int64, torch.bool, torch.complex64) and host.numel()
    options = "" if is_usual else f", dtype={dtype}"
    tracked = ", requires_grad=True" * tensor.requires_grad
    if not host.numel():
        return f"torch.zeros({tuple(host.shape)}{options}, device=device_type{tracked})"
    if host.numel() <= _SPELT_OUT or not host.is_floating_point():
        rounded = host.double().round(decimals=2) if host.is_floating_point() else host
        if host.is_complex():
            rounded = torch.view_as_complex(torch.view_as_real(host.resolve_conj()).double().round(decimals=2))
        made = f"torch.tensor({_written(rounded.tolist(), 0, True)}{options}, device=device_type{tracked})"
        return made + ".conj()" * tensor.is_conj()
    low, high = (round(float(end), 2) for end in (host.min(), host.max()))
    spread = f"torch.linspace({low}, {high}, {host.numel()}{options}).reshape{tuple(host.shape)}".replace(",)", ")")
    return f"{spread}.to(device_type){'.requires_grad_()' * tensor.requires_grad}"
