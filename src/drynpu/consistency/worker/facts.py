"""Observes values as facts: Python expressions, each with what it evaluates to.

Facts can be compared between processes, and written down as assertions. A fact's value is the source of a literal, a
list of an object's attributes, or a description of a tensor.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import io
import itertools
import logging
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from drynpu.consistency.worker.literals import literal

Facts = dict[str, Any]
_MAX_DEPTH, _MAX_ITEMS, _MAX_TEXT, _MAX_VALUES = 5, 24, 4000, 256
_OPAQUE = (types.ModuleType, logging.Logger, logging.Handler, types.FrameType, types.CodeType, types.GeneratorType)
_BY_NAME = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
# The compiled class's own methods, which neither a subclass nor a broken API stands in front of.
_Base: Any = torch._C.TensorBase


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Looking at tensors must not show in the modes, graphs and traces of the code that is being watched."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def is_real(value: Any) -> bool:
    """Whether it is a tensor with data of its own, as opposed to a fake, wrapped or lazy one."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)
        and not (torch._C._functorch.is_functorch_wrapped_tensor(value) or torch._is_functional_tensor(value))
        and _Base.device.__get__(value).type != "meta"
    )


def tensors_in(value: Any, limit: int = 2000) -> list[torch.Tensor]:
    seen: set[int] = set()
    found, queue = [], deque([(value, 0)])
    while queue and len(seen) < limit:
        value, depth = queue.popleft()
        if id(value) in seen or depth > _MAX_DEPTH + 2 or issubclass(type(value), _OPAQUE + _BY_NAME):
            continue
        seen.add(id(value))
        with contextlib.suppress(Exception):
            if isinstance(value, torch.Tensor | torch.UntypedStorage):
                with unobserved():
                    found += [value] * (not isinstance(value, torch.Tensor) or is_real(value))
                continue
            is_collection = isinstance(value, list | tuple | set | deque)
            inner = value if is_collection else (value if isinstance(value, dict) else vars(value)).values()
            queue += [(item, depth + 1) for item in itertools.islice(inner, 100)]
    return found  # type: ignore[return-value]


def devices_in(value: Any) -> list[str]:
    with unobserved():
        return sorted({tensor.device.type for tensor in tensors_in(value)})


def observe(roots: Mapping[str, Any], limit: int = 120) -> Facts:
    """At most `limit` facts of each root, the nearest first."""
    facts: Facts = {}
    names = {id(value): name for name, value in reversed(list(roots.items())) if name.isidentifier()}
    with unobserved():
        for root, value in roots.items():
            queue, seen, stop = deque([(root, value, 0)]), set(), len(facts) + limit
            while queue and len(facts) < stop:
                path, value, depth = queue.popleft()
                if (text := literal(value)) is not None:
                    facts[path] = text[:_MAX_TEXT]
                    if type(value) not in (list, dict) or value:
                        continue
                elif names.get(id(value), root) != root and depth < 2:
                    facts[f"{path} is {names[id(value)]}"] = "True"
                if id(value) not in seen and depth <= _MAX_DEPTH:
                    seen.add(id(value))
                    with contextlib.suppress(Exception):
                        queue += [(name, part, depth + 1) for name, part in _parts(path, value, facts)]
    return facts


def _parts(path: str, value: Any, facts: Facts) -> list[tuple[str, Any]]:
    """Records what can be said of the value itself, and gives its parts."""
    kind: Any = type(value)
    if kind in (list, dict) and not value:
        facts[f"len({path})"] = "0"
        return []
    facts[f"type({path}).__name__"] = literal(kind.__name__)
    if isinstance(value, torch.Tensor):
        facts[path] = describe_tensor(value)
        has_grad = is_real(value) and _Base.is_leaf.__get__(value) and _Base.requires_grad.__get__(value)
        return [(f"{path}.grad", _Base.grad.__get__(value))] * has_grad + _attributes(path, vars(value))
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        raw = getattr(value, "_untyped_storage", value)
        held = torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw)
        facts[f"{path}.tolist()"] = {**describe_tensor(held), "storage": True}
        return [
            (f"{path}.size()", value.size()),
            *([(f"{path}.dtype", value.dtype)] if isinstance(value, torch.TypedStorage) else []),
        ]
    if issubclass(kind, _OPAQUE) or isinstance(value, contextlib._GeneratorContextManager):
        return []
    if isinstance(value, _BY_NAME):
        own = vars(value) if kind is types.FunctionType else {}
        return [(f"{path}.__name__", value.__name__), *_attributes(path, own)]
    if isinstance(value, enum.Enum):
        return [(f"{path}.name", value.name), (f"{path}.value", value.value)]
    if kind.__name__ == "_LoggingWatcher":  # what assertLogs gives
        return [(f"{path}.records[0].getMessage()", value.records[0].getMessage())]
    if isinstance(value, io.StringIO):
        return [(f"{path}.getvalue()", value.getvalue())]
    if isinstance(value, io.BytesIO):  # saved bytes name their device
        return [(f"bool({path}.getvalue())", bool(value.getvalue()))]
    if isinstance(value, torch._C.Future):
        return [(f"{path}.value()", value.value()) if value.done() else (f"{path}.done()", False)]
    if kind.__module__ == "numpy":
        return [(f"{path}.tolist()", value.tolist())]
    is_symbolic = kind.__module__.startswith(("sympy", "typing", "torch.utils._sympy.f")) or kind.__name__[:3] == "Sym"
    is_text = is_symbolic or isinstance(value, os.PathLike | str | int | float | BaseException | types.UnionType)
    if is_text and kind.__repr__ is not object.__repr__ and not hasattr(kind, "__dataclass_fields__"):
        return [(f"str({path})", str(value))]
    return [*_items(path, value), *_members(path, value, facts)]


def _items(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | types.MappingProxyType):
        keys = list(value)
        if literal(keys[:_MAX_ITEMS]) and not all(type(key) is int for key in keys):
            items = [(f"{path}[{literal(key)}]", value[key]) for key in keys[:_MAX_ITEMS]]
            return [(f"len({path})", len(keys)), *items]
        # Keys that are numbers are mostly the ids of handles.
        items = [(f"list({path}.values())[{n}]", value[key]) for n, key in enumerate(keys[:_MAX_ITEMS])]
        items += [(f"list({path})[{n}]", key) for n, key in enumerate(keys[:_MAX_ITEMS]) if type(key) is not int]
        return [(f"len({path})", len(keys)), *items]
    if isinstance(value, set | frozenset):
        return [(f"len({path})", len(value))]
    if isinstance(value, list | tuple | deque):
        fields = getattr(value, "_fields", ())
        items = list(itertools.islice(tuple.__iter__(value) if isinstance(value, tuple) else value, _MAX_ITEMS))
        named = [(f"{path}.{fields[n]}" if fields else f"{path}[{n}]", item) for n, item in enumerate(items)]
        return named if fields else [(f"len({path})", len(value)), *named]
    return []


def _members(path: str, value: Any, facts: Facts) -> list[tuple[str, Any]]:
    kind: Any = type(value)
    state = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        held = {**dict(value._parameters.items()), **dict(value._buffers.items()), **dict(value._modules.items())}
        state = {**held, **{k: v for k, v in state.items() if k not in ("_parameters", "_buffers", "_modules")}}
        facts[f"list({path}.state_dict())"] = literal(list(_state_names(value)))
    if not isinstance(value, list | tuple | deque | dict | set):
        # Only compiled properties and slots are read: one that is written in Python may do anything.
        for cls in kind.__mro__[:-1]:
            for name, member in vars(cls).items():
                is_compiled = inspect.isdatadescriptor(member) and not inspect.isfunction(getattr(member, "fget", 0))
                if is_compiled and name[0] != "_" and type(member).__module__ == "builtins" and name not in state:
                    with contextlib.suppress(Exception):
                        state[name] = getattr(value, name)
    elif type(value).__module__ == "collections" and hasattr(value, "default_factory"):
        state["default_factory"] = value.default_factory
    facts[f"vars({path})"] = sorted(map(str, state))
    is_described = kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
    # What it says of itself stands for the state that is out of sight: in C++, or further than is followed.
    is_hidden = not state or kind.__module__.startswith(("torch.fx.graph", "torch.fx.node", "torch.utils._pytree"))
    if is_described and is_hidden and not isinstance(value, list | tuple | deque | dict | set):
        with contextlib.suppress(Exception):
            if " at 0x" not in (text := str(value)):
                return [(f"str({path})", text), *_attributes(path, state)]
    return _attributes(path, state)


def _state_names(module: torch.nn.Module, prefix: str = "") -> Iterator[str]:
    """As state_dict's, without calling an API that may be the one under test."""
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if tensor is not None and name not in getattr(module, "_non_persistent_buffers_set", ()):
            yield prefix + name
    for name, child in module._modules.items():
        yield from _state_names(child, f"{prefix}{name}.") if child is not None else ()


def _attributes(path: str, state: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    names = sorted((name for name in state if isinstance(name, str) and name[:2] != "__"), key=lambda n: n[:1] == "_")
    return [(f"{path}.{name}" if name.isidentifier() else f'getattr({path}, "{name}")', state[name]) for name in names]


def describe_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    found: dict[str, Any] = {"dtype": str(tensor.dtype), "device": tensor.device.type, "values": None}
    found["requires_grad"] = _Base.requires_grad.__get__(tensor)
    with contextlib.suppress(Exception):  # a nested or lazy one has none
        found["shape"] = [size if type(size) is int else str(size) for size in _Base.size(tensor)]
    found["real"] = is_real(tensor)
    if found["real"]:
        with contextlib.suppress(Exception):
            host = _Base.cpu(_Base.detach(tensor))
            host = host.dequantize() if host.is_quantized else host if host.layout == torch.strided else host.to_dense()
            flat = _Base.reshape(host.resolve_conj().resolve_neg(), -1)
            flat = _Base.reshape(torch.view_as_real(flat), -1) if flat.is_complex() else flat
            if len(flat) > _MAX_VALUES:  # a sample, and a mean for the rest
                mean = _Base.mean(_Base.nan_to_num(_Base.abs(_Base.double(flat)), 0, 0, 0))
                found["mean"], flat = _Base.tolist(mean), flat[:: len(flat) // _MAX_VALUES + 1]
            found["values"] = _Base.tolist(flat)
    return found


def global_state(holders: Iterable[Any]) -> dict[str, Any]:
    """The variables of some modules and classes, by their dotted names."""
    roots = {}
    for holder in (holder for holder in holders if inspect.ismodule(holder) or inspect.isclass(holder)):
        prefix = holder.__name__ if inspect.ismodule(holder) else f"{holder.__module__}.{holder.__qualname__}"
        if prefix in ("torch", "torch._C") or prefix.partition(".")[0] not in ("torch", "torch_npu"):
            continue
        is_hidden = inspect.ismodule(holder) and not _is_reachable(prefix)
        variables = dict(vars(holder))
        if type(holder).__name__ == "ConfigModuleInstance":
            variables = {name: getattr(holder, name, None) for name in vars(holder)["_config"] if name.isidentifier()}
        for name, value in variables.items():
            is_code = callable(value) or hasattr(type(value), "__get__") or isinstance(value, _OPAQUE)
            if not (name.startswith("__") or is_code or type(value).__module__ in ("typing", "__future__", "_abc")):
                roots[f'sys.modules["{prefix}"].{name}' if is_hidden else f"{prefix}.{name}"] = value
    return roots


def _is_reachable(module: str) -> bool:
    parts = module.split(".")
    names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
    return all(vars(sys.modules[a]).get(b.rpartition(".")[2]) is sys.modules[b] for a, b in itertools.pairwise(names))
