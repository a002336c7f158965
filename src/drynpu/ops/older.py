"""Operators as an older release of torch_npu has them: with its schemas, and the newest formulas."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property, wraps
from typing import Any

import torch

from drynpu.ascend.operators import Schema
from drynpu.ascend.releases import Release
from drynpu.ops.kernels import Kernels
from drynpu.ops.registry import Operator


def _key(schema: Schema) -> str:
    return f"{schema.namespace}::{schema.overload}"


def as_released(schema: Schema, release: Release) -> Schema:
    def released(argument: str) -> str:
        declared = argument.partition("=")[0]
        default = release.differences.get(f"{_key(schema)}({declared.rpartition(' ')[2]})", "")
        return "" if default is None else f"{declared}={default}" if default else argument

    if schema.namespace == "aten":
        return schema
    head, arguments, results = re.findall(r"([^(]*)\((.*)\) *-> *(.*)", schema.text)[0]
    kept = ", ".join(filter(None, map(released, re.split(r", *(?![^\[]*\])", arguments)))).removesuffix(", *")
    if isinstance(count := release.differences.get(_key(schema)), int):
        results = f"({', '.join(results.strip('()').split(', ')[:count])})"
    return schema._replace(text=f"{head}({kept}) -> {results}")


class OlderKernels(Kernels):
    """An argument that the release lacks reaches the formula with its default."""

    def __init__(self, operator: Operator, newest: Schema, release: Release) -> None:
        has_backward = not release.lacks(f"{_key(newest)}_backward")
        super().__init__(operator if has_backward else operator._replace(backward=None))
        self._newest = {each.name: each.default_value for each in torch._C.parse_schema(newest.text).arguments}
        self._results = release.differences.get(_key(newest))

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self._newest | super().bind(args, kwargs)

    @cached_property
    def pack(self) -> Callable[[Sequence[Any]], Any]:
        count = self._results
        return (lambda results: tuple(results[:count])) if isinstance(count, int) else super().pack


def explain_arguments(schemas: Sequence[Schema], release: Release) -> None:
    """torch refuses an argument that the release's schema lacks. This adds which release brought it."""
    by_packet: dict[Any, list[Schema]] = {}
    for schema in schemas:
        if any(release.lacking(f"{_key(schema)}(")):
            packet = getattr(getattr(torch.ops, schema.namespace), schema.name)
            by_packet.setdefault(packet, []).append(schema)
            _explain_in(getattr(packet, schema.overload.partition(".")[2] or "default"), [schema], release)
    for packet, overloads in by_packet.items():
        _explain_in(packet, overloads, release)


def _explain_in(operator: Any, newest: Sequence[Schema], release: Release) -> None:
    call = operator._op

    @wraps(call)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            for schema in newest if "Declaration: " in str(error) or "Schema: " in str(error) else ():
                names = [argument.name for argument in torch._C.parse_schema(schema.text).arguments]
                for name in (*kwargs, *names[: len(args)]):
                    if release.lacks(key := f"{_key(schema)}({name})"):
                        why = release.explain(key, f"the argument {name} of {schema.name}")
                        raise type(error)(f"{why}\n{error}") from None
            raise

    operator._op = explained
    torch.jit._builtins._register_builtin(explained, f"{newest[0].namespace}::{newest[0].name}")


def explain_operators(release: Release) -> None:
    """Likewise for an operator that `torch.ops.npu` lacks."""

    class _OpNamespace(torch._ops._OpNamespace):
        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                if release.lacks(key := f"npu::{name}"):
                    raise AttributeError(release.explain(key, f"torch.ops.npu.{name}")) from None
                raise

    torch.ops.npu.__class__ = _OpNamespace
