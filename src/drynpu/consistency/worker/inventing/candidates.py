"""What might be given for a parameter, as source, the likeliest first."""

from __future__ import annotations

import builtins
import collections.abc
import enum
import inspect
import itertools
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import torch

from drynpu.consistency.worker import fixtures
from drynpu.consistency.worker.fixtures import of_class
from drynpu.consistency.worker.inventing.signatures import Parameter
from drynpu.consistency.worker.literals import source_of

_BY_NAME: dict[str, list[str]] = {}
for _names, _sources in fixtures.BY_NAME.items():
    for _name in _names.split():
        _BY_NAME[_name] = _BY_NAME.get(_name, []) + _sources
_PLAIN = (int, float, bool, str)

Builder = Callable[[type], list[str]]  # the sources that make instances of a class


class _Names(dict[str, Any]):
    """An annotation may name what its module imports only for type checkers."""

    def __missing__(self, name: str) -> Any:
        plain = name.removeprefix("_")  # the stubs' _int and _bool
        for holder in (builtins, typing, torch, torch.types, torch.fx):
            for one in (name, plain):
                if hasattr(holder, one) and (holder is builtins or not inspect.isroutine(getattr(holder, one))):
                    return getattr(holder, one)
        if name not in ("torch", "sympy", "datetime", "os", "io", "collections", "typing"):
            raise KeyError(name)
        return __import__(name)


def _resolved(annotation: Any, module: Any) -> Any:
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str):
        return text
    try:
        return _resolved(eval(text, {}, _Names(vars(module))), module)
    except Exception:
        # By the names in it alone.
        names = [name for name in re.findall(r"(\w+)(?![\w.])", text) if name not in ("Optional", "Union", "None")]
        classes = [name if of_class(name) else _class_named(name) or name for name in names]
        return _Vague(tuple(classes), names[:1] in (["list"], ["List"], ["Sequence"], ["Iterable"]))


def _class_named(name: str) -> type | None:
    modules = [module for key, module in sorted(sys.modules.items()) if key.startswith("torch.")]
    return next((cls for module in modules if inspect.isclass(cls := vars(module).get(name))), None)


class _Vague(typing.NamedTuple):
    classes: tuple[Any, ...]
    is_many: bool


def _interleaved(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(one for row in itertools.zip_longest(*lists) for one in row if one))


class Candidates:
    def __init__(self, module: Any, docstring: str, words: list[str], build: Builder) -> None:
        self._module, self._docstring, self._words, self._build = module, docstring, words, build

    def fitting(self, parameter: Parameter) -> list[str]:
        words = parameter.name.lower().strip("_").split("_")
        named = next((_BY_NAME[key] for key in ("_".join(words), words[-1], words[0]) if key in _BY_NAME), [])
        annotation = parameter.annotation or self._documented(parameter.name)
        if not annotation and type(parameter.default) in _PLAIN:
            annotation = type(parameter.default)
        typed = self._of_type(annotation, 0)
        if typed == fixtures.STRINGS:
            typed = typed[:3] + self._words + typed[3:]
            named = self._choices(parameter.name) + [one for one in named if re.match(r'"|folder|saved|os\.|dev', one)]
        elif typed and typed[0] != "x" and len(typed) < 12:
            named = [one for one in named if one in typed or (typed == of_class(int) and one.isdigit())]
        elif typed:
            named = [one for one in named if one in typed]
        return [one for one in dict.fromkeys(named + typed) if parameter.is_required or one != repr(parameter.default)]

    def _documented(self, name: str) -> str | None:
        found = re.search(rf"^\s*{name} \(([^)]*)\):", self._docstring, re.MULTILINE)
        return found and re.sub(r":\w+:|[`~]|, optional", "", found[1]).replace(" or ", " | ").replace(
            "callable", "Callable"
        )

    def _choices(self, name: str) -> list[str]:
        """The quoted words in the docstring's entry for a parameter."""
        entry = re.search(rf"^( *){name}\b.*:.*(\n\1 +.*)*", self._docstring, re.MULTILINE)
        return [f'"{word}"' for word in re.findall(r"""["']([\w.-]+)["']""", entry[0] if entry else "")][:4]

    def _of_type(self, annotation: Any, depth: int) -> list[str]:
        kind = _resolved(annotation, self._module)
        origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)

        def inner(one: Any) -> list[str]:
            return self._of_type(one, depth + 1) if depth < 4 else []

        if isinstance(kind, _Vague):
            found = _interleaved(
                [of_class(one) if isinstance(one, str) else inner(one) for one in kind.classes[kind.is_many :]]
            )
            return [f"[{one}]" for one in found[:3]] + ["[]"] if kind.is_many else found
        if kind is None or kind is Any or kind is object or isinstance(kind, typing.TypeVar):
            return inner(kind.__bound__) if isinstance(kind, typing.TypeVar) else []
        if origin in (typing.Union, types.UnionType):
            found = _interleaved([inner(one) for one in arguments if one is not type(None)])
            return found[:16] + ["None"] * (type(None) in arguments and bool(found))
        if origin is typing.Literal:
            return [text for one in arguments if (text := source_of(one))]
        if hasattr(kind, "__supertype__") or origin is typing.Annotated:
            return inner(getattr(kind, "__supertype__", None) or arguments[0])
        if not inspect.isclass(origin):
            return []
        if origin is type and arguments and inspect.isclass(arguments[0]):
            return [*filter(None, [source_of(arguments[0])]), *of_class(type)]
        if origin.__name__ == "Callable" and arguments and isinstance(arguments[0], list):
            if "GradBucket" in str(arguments[0]):
                return ["keep_bucket"]
            return (
                ["first", "record"] if len(arguments[0]) > 1 else [one for one in fixtures.FUNCTIONS if one != "module"]
            )
        if found := of_class(origin):
            return found
        if isinstance(origin, enum.EnumMeta):
            return [text for one in list(origin)[:4] if (text := source_of(one))]  # type: ignore[var-annotated]
        if hasattr(origin, "__entries"):  # a binding's enum
            return [f"{source_of(origin)}.{name}" for name in list(vars(origin)["__entries"])[:4]]
        if origin.__module__ in ("builtins", "collections", "collections.abc"):
            return _collections(origin, [inner(one) for one in arguments if one is not ...], ... in arguments)
        return self._build(origin)


def _collections(kind: type, parts: list[list[str]], is_open: bool) -> list[str]:
    items = (parts[-1] if parts else []) or ["x", "2"]
    pair = ", ".join(items[:2])
    if issubclass(kind, collections.abc.Mapping):
        keys = [key for key in (parts[0] if parts else []) or ['"x"'] if key != '"name"']
        keys.sort(key=lambda key: key != '"x"')
        return [*(f"{{{keys[0]}: {item}}}" for item in items[:2]), "{}"]
    if kind is tuple and len(parts) > 1 and not is_open:
        return [f"({', '.join((part or ['x'])[0] for part in parts)})"]
    if kind is tuple:
        return [f"({items[0]},)", f"({pair},)".replace(",)", ")" if "," in pair else ",)"), "()"]
    if issubclass(kind, collections.abc.Set):
        return [f"{{{items[0]}}}", "set()"]
    if issubclass(kind, collections.abc.Iterable):
        return [f"[{items[0]}]", f"[{pair}]", f"[{items[-1]}]", "[]"]
    return []
