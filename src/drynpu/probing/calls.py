"""From a call of the catalogue to its arguments. They are made and cast on the host, where a cast is exact."""

from __future__ import annotations

import contextlib
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from drynpu.ascend.profile import OPERANDS
from drynpu.recording.catalogue import TRIED, Call


def name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


@cache
def overload_named(operator: str) -> Any:
    """None if this torch or this torch_npu lacks it."""
    namespace, _, name = operator.rpartition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), name, None), overload or "default", None)


def has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def operands_of(op: Any) -> list[str]:
    """The arguments that have a say in the dtype that it works in, even as numbers."""
    promotes = any(torch.Tag.pointwise in form.tags for form in (op, *forms_of(op))) or "_foreach_" in op.name()
    return [each.name for each in op._schema.arguments if promotes and each.name in (*OPERANDS, "scalar", "scalars")]


@cache
def forms_of(op: Any) -> list[Any]:
    """Of the functional, in-place and `out=` forms, the others."""

    def inputs(form: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in form._schema.arguments if not argument.is_out]

    name = op._schema.name.partition("::")[2]
    names = [name] if name.endswith("__") else [name.removesuffix("_"), name.removesuffix("_") + "_"]
    packets = filter(None, (getattr(getattr(torch.ops, op.namespace), each, None) for each in names))
    forms = (getattr(packet, overload) for packet in packets for overload in packet.overloads())
    return [form for form in forms if form != op and inputs(form) == inputs(op)]


@cache
def outs_of(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _built(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_built(item, dtype) for item in value]
    if not isinstance(value, dict):
        return value
    if "device" in value:
        return torch.device("cpu")
    if "torch" in value:
        return dtype if value["torch"] == TRIED else getattr(torch, value["torch"])
    shape, values = value["shape"], value.get("values", 1)
    if values == "eye":
        tensor = torch.eye(*shape[-2:]).expand(shape).contiguous()
    else:
        tensor = torch.tensor(values).view(shape) if isinstance(values, list) else torch.full(shape, values)
    return tensor.to(getattr(torch, value["dtype"]) if "dtype" in value else dtype)


def on_host(op: Any, call: Call, dtype: torch.dtype) -> dict[str, Any]:
    arguments = {name: _built(value, dtype) for name, value in call.items()}
    for name in arguments.keys() & operands_of(op) if dtype == torch.bool else ():
        arguments[name] = tree_map_only(int, bool, arguments[name])
    # An `out` gets the dtype that the result would have, which need not be the inputs'.
    outs = outs_of(op)
    for functional in [form for form in forms_of(op) if not form._schema.is_mutable] if outs else ():
        with contextlib.suppress(Exception):
            results = functional(**{name: value for name, value in arguments.items() if name not in outs})
            for name, result in zip(outs, results if isinstance(results, tuple) else [results], strict=True):
                arguments[name] = arguments[name].to(result.dtype)
    return arguments


def _moved(value: Any, described: Any, transposed: bool) -> Any:
    if isinstance(value, list):
        return [_moved(*pair, transposed) for pair in zip(value, described, strict=True)]
    if isinstance(value, torch.device):
        return torch.device("npu")
    if not isinstance(value, Tensor) or described.get("host"):
        return value
    if transposed and value.dim() > 1:
        return _moved(value.transpose(-1, -2).contiguous(), described, False).transpose(-1, -2)
    return torch.empty(value.shape, dtype=value.dtype, device="npu").copy_(value)


def on_card(call: Call, arguments: dict[str, Any], transposed: bool = False) -> dict[str, Any]:
    """By plain transfers, which take no kernel."""
    return {name: _moved(value, call[name], transposed) for name, value in arguments.items()}
