"""The parameters of an API, from whichever source tells them: Python, a binding's docstring, a stub or a schema."""

from __future__ import annotations

import ast
import contextlib
import inspect
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drynpu.consistency.worker.errors import TORCH_FOLDER
from drynpu.consistency.worker.subject import Subject

_MAX_OVERLOADS = 4


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: Any = None  # a type, or its text
    is_required: bool = True
    default: Any = field(default=None, compare=False)
    form: str = "either"  # or position, keyword, or star for *args


Signature = list[Parameter]


def signatures(subject: Subject) -> list[Signature]:
    """Without a method's receiver. If nothing tells them, a guess for each small number of arguments."""
    if subject.kind not in ("function", "method", "class"):
        return [[]]
    found = _from_python(subject)
    if not found or [one.form for one in found[0]] == ["star"]:  # which says little
        found = (_from_docstring(subject) + _from_stubs(subject))[:_MAX_OVERLOADS] + _from_schemas(subject) + found
    if not found or [one.form for one in found[0]] == ["star"]:
        found += [[Parameter(f"argument{n}", form="position") for n in range(count)] for count in (1, 0, 2, 3)]
    return found


def _from_python(subject: Subject) -> list[Signature]:
    functions = [subject.original]
    if subject.kind == "class":  # one that passes its arguments on takes those of its base
        functions += [
            vars(cls)[name] for cls in subject.target.__mro__ for name in ("__init__", "__new__") if name in vars(cls)
        ]
        functions = [one for one in (getattr(one, "__func__", one) for one in functions) if inspect.isfunction(one)]
        functions = functions or [subject.target]
    found = []
    for function in functions[:4]:
        with contextlib.suppress(TypeError, ValueError):
            listed = list(inspect.signature(function).parameters.values())
            is_unbound = subject.kind == "method" or (subject.kind == "class" and function is not subject.target)
            listed = listed[is_unbound and bool(listed) and listed[0].kind is not listed[0].VAR_POSITIONAL :]
            found.append([_parameter(one) for one in listed if one.kind is not one.VAR_KEYWORD])
            if not any(one.kind is one.VAR_POSITIONAL for one in listed):
                break
    return found[::-1]


def _parameter(one: inspect.Parameter) -> Parameter:
    forms: dict[Any, str] = {one.POSITIONAL_ONLY: "position", one.KEYWORD_ONLY: "keyword", one.VAR_POSITIONAL: "star"}
    annotation = None if one.annotation is one.empty else one.annotation
    is_required = one.default is one.empty
    return Parameter(
        one.name, annotation, is_required, None if is_required else one.default, forms.get(one.kind, "either")
    )


def _parsed(text: str, is_unbound: bool) -> list[Signature]:
    text = re.sub(r"(\*\w+), \*,", r"\1,", text)  # the docs of torch's factories have both
    try:
        [definition] = ast.parse(f"def f({re.sub(r'<[^<>]*>|::', '_', text)}): ...").body
    except (SyntaxError, ValueError):
        return []
    assert isinstance(definition, ast.FunctionDef)
    arguments, found = definition.args, []
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    listed = [(one, n < required, "either") for n, one in enumerate(positional)]
    listed += [(one, True, "star") for one in filter(None, [arguments.vararg])]
    listed += [(one, d is None, "keyword") for one, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    for one, is_required, form in listed:
        found.append(Parameter(one.arg, one.annotation and ast.unparse(one.annotation), is_required, None, form))
    return [found[is_unbound and bool(found) and found[0].name in ("self", "cls", "arg0") :]]


def _from_docstring(subject: Subject) -> list[Signature]:
    found = []
    for holder in (subject.original, subject.target):
        text = getattr(holder, "__doc__", None)
        pattern = rf"^\s*(?:\d+\. |\.\. \w+:: )?[\w.]*?(?:{re.escape(subject.member)}|__init__)\((.*?)\)(?: ->.*)?$"
        for line in re.findall(pattern, text if isinstance(text, str) else "", re.MULTILINE):
            if line != "*args, **kwargs":
                found += _parsed(line.replace("\\", ""), subject.kind != "function")
        if found:
            break
    return found


@cache
def _stubs() -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(Path(TORCH_FOLDER, "_C").rglob("*.pyi")))


def _from_stubs(subject: Subject) -> list[Signature]:
    text, name = _stubs(), subject.member
    if subject.kind != "function" or subject.owner:
        classes = (subject.target if subject.kind == "class" else subject.owner).__mro__
        bodies = [re.search(rf"^class {cls.__name__}\b.*\n((?:[ \n].*\n?)*)", text, re.MULTILINE) for cls in classes]
        text = "".join(re.sub(r"(?m)^    ", "", body[1]) for body in bodies if body)
        name = "__init__" if subject.kind == "class" else name
    lines = re.findall(rf"^def {name}\((.*?)\)\s*(?:->[^:]*)?:", text, re.MULTILINE | re.DOTALL)
    return [one for line in lines[:_MAX_OVERLOADS] for one in _parsed(line, subject.kind != "function")]


def _from_schemas(subject: Subject) -> list[Signature]:
    found = []
    if subject.parent is torch.Tensor or (subject.kind == "function" and not inspect.isfunction(subject.target)):
        name = re.sub(r"^torch\.(linalg|fft|special)\.", r"\1_", subject.name).rpartition(".")[2]
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")[:2]:
            listed = [
                Parameter(
                    one.name,
                    str(one.type),
                    not one.has_default_value(),
                    None,
                    "keyword" if one.kwarg_only else "either",
                )
                for one in schema.arguments
            ]
            found.append(listed[subject.kind == "method" :])
    return found
