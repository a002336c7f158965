"""What the running torch says about a name."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable
from typing import Any

_MISSING = object()


def _child(parent: Any, name: str) -> Any:
    if name == "__main__":
        return _MISSING
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.suppress(Exception):
            return getattr(parent, name)
        with contextlib.suppress(Exception):
            return importlib.import_module(f"{parent.__name__}.{name}")
        # A function may hide the module of the same name.
        if inspect.isfunction(parent) and parent.__module__.endswith(f".{parent.__name__}"):
            return getattr(inspect.getmodule(parent), name, _MISSING)
    return inspect.getattr_static(parent, name, _MISSING)


def walk(name: str) -> list[Any]:
    """The objects along a dotted name, as far as it exists."""
    root, *parts = name.split(".")
    try:
        found = [importlib.import_module(root)]
    except ImportError:
        return []
    for part in parts:
        if (child := _child(found[-1], part)) is _MISSING:
            break
        found.append(child)
    return found


def describe(name: str, with_members: bool) -> dict[str, Any]:
    parts, found = name.split("."), walk(name)
    if len(found) < len(parts):
        return {"exists": False, "suggestions": _suggestions(parts, found)}
    parent, target = [None, *found][-2:]
    declared = inspect.getattr_static(parent, parts[-1], target) if inspect.isclass(parent) else target
    kind = _kind(declared, parent)
    docstring = _docstring(declared, kind)
    exported = getattr(parent, "__all__", parts[-1:]) if inspect.ismodule(parent) else parts[-1:]
    is_hidden = any(part.startswith("_") and not part.endswith("__") for part in parts)
    return {
        "exists": True,
        "kind": kind,
        "signature": _signature(target) if kind in ("function", "method", "class") else "",
        "description": _summary(docstring, parts[-1]),
        "value": _constant(target) if kind == "attribute" else "",
        # PyTorch's docs are made from docstrings, so a function or class without one is not in them.
        "private": is_hidden or (not docstring and (kind != "attribute" or parts[-1] not in exported)),
        "members": [f"{name}.{member}" for member in _members(target)] if with_members else [],
    }


def _kind(target: Any, parent: Any) -> str:
    if inspect.ismodule(target):
        return "module"
    if inspect.isclass(target):
        return "class"
    if callable(target) or isinstance(target, classmethod):
        return "function" if inspect.ismodule(parent) else "method"
    return "attribute"


def _docstring(target: Any, kind: str) -> str:
    if kind == "attribute":  # a constant's __doc__ is that of its type
        target = getattr(target, "fget", target)
        if not (inspect.isroutine(target) or inspect.isdatadescriptor(target)):
            return ""
        if getattr(target, "__doc__", None) is getattr(type(target), "__doc__", None):
            return ""
    text = getattr(target, "__doc__", None)
    return inspect.cleandoc(text) if isinstance(text, str) else ""


def _summary(docstring: str, name: str) -> str:
    """The first paragraph of prose, without reStructuredText's marks."""
    for paragraph in re.split(r"\n\s*\n", docstring):
        if paragraph.strip() and not re.match(rf"\s*(\.\. |[\w.]*{re.escape(name)}\()", paragraph):
            prose = re.split(r"\n\s*(?:Args|Arguments|Returns|Example)s?:", paragraph)[0]
            return " ".join(re.sub(r"(?::\w+:)?`+~?([^`]*)`+", r"\1", prose).split())
    return ""


def _signature(target: Any) -> str:
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return ""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(signature.replace(parameters=bare, return_annotation=signature.empty)))


def _constant(target: Any) -> str:
    text = repr(target)
    return text if len(text) < 80 and not text.startswith("<") else ""


def _members(target: Any) -> list[str]:
    """Public names: a class's own and those it inherits from torch; a module's, with those of its classes."""
    if inspect.isclass(target):
        package = target.__module__.partition(".")[0]
        lineage = [cls for cls in target.__mro__ if cls.__module__.partition(".")[0] == package]
        return sorted({name for cls in lineage for name in vars(cls) if not name.startswith("_")})
    if not inspect.ismodule(target):
        return []
    public = [name for name in getattr(target, "__all__", None) or dir(target) if not name.startswith("_")]
    found = []
    for name in sorted(set(public)):
        member = _child(target, name)
        home = str(getattr(member, "__module__", None) or "")
        is_own = hasattr(target, "__all__") or home.startswith((target.__name__, "torch._C")) or home == "torch"
        if member is not _MISSING and is_own and not inspect.ismodule(member):
            found.append(name)
            if inspect.isclass(member):
                found += [f"{name}.{inner}" for inner in _members(member) if inner in vars(member)]
    return found


def _suggestions(parts: list[str], found: list[Any]) -> list[str]:
    if not found:
        return []
    position, parent = len(found), found[-1]
    if position == 1 and len(parts) > 2 and difflib.get_close_matches(parts[1].lower(), ["torch"], 1, 0.7):
        return [".".join(["torch", *parts[2:]])]  # it was the root that was mistyped
    known = set(dir(parent))
    if inspect.ismodule(parent):
        known |= {module.name for module in pkgutil.iter_modules(vars(parent).get("__path__", []))}
    known = {name for name in known if parts[position].startswith("_") or not name.startswith("_")}
    close = difflib.get_close_matches(parts[position].lower(), sorted({name.lower() for name in known}), 3, 0.74)
    names = [name for lower in close for name in sorted(known) if name.lower() == lower]
    proposals = [[*parts[:position], name, *parts[position + 1 :]] for name in names]
    return [".".join(proposal) for proposal in proposals if len(walk(".".join(proposal))) == len(parts)][:3]


def describe_all(task: dict[str, Any], emit: Callable[..., None]) -> None:
    for name in task["names"]:
        emit("described", name=name, **describe(name, task["members"]))
