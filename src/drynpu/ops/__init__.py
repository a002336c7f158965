"""The vendor's own operators, one family a module. Each is a plan, which validates, and a plain formula.

Formulas compute with aten operators on the npu tensors, so that they obey the deterministic level.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from drynpu import core, missing
from drynpu.ascend.dtypes import DTYPE_CONSTANTS
from drynpu.ascend.operators import SCHEMAS, Schema
from drynpu.ascend.releases import NEWEST
from drynpu.core.untraced import untraced
from drynpu.ops.formats import get_npu_format

_libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace in ("npu", "atb", "aten")}


@cache
def _kernels(overload: str) -> Any:
    """Imported at the first call, to keep the start quick."""
    from drynpu.ops.families import OPERATORS
    from drynpu.ops.kernels import Kernels

    if (release := core.settings().release) == NEWEST:
        return Kernels(OPERATORS[overload])
    from drynpu.ops.older import OlderKernels

    return OlderKernels(OPERATORS[overload], next(each for each in SCHEMAS if each.overload == overload), release)


@cache
def _released() -> list[Schema]:
    release = core.settings().release
    return [schema for schema in SCHEMAS if not release.lacks(f"{schema.namespace}::{schema.overload}")]


def _define(schema: Schema) -> None:
    overload, library = schema.overload, _libraries[schema.namespace]

    def kernel(role: str) -> Callable[..., Any]:
        return untraced(lambda *args, **kwargs: getattr(_kernels(overload), role)(*args, **kwargs))

    if schema.namespace == "aten":
        library.impl(overload, kernel("compute"), "PrivateUse1")
        if schema.kind == "differentiable-stand-in":
            library.impl(overload, kernel("compute"), "AutogradPrivateUse1")
        return
    text = schema.text.removeprefix(f"{schema.namespace}::")
    library.define(text, tags=[torch.Tag.nondeterministic_seeded] if schema.kind == "random" else [])
    if schema.kind == "composite":
        library.impl(overload, kernel("compute"), "CompositeImplicitAutograd")
        return
    library.impl(overload, kernel("compute"), "PrivateUse1")
    library.impl(overload, kernel("autograd"), "Autograd", with_keyset=True)
    torch.library.register_fake(f"{schema.namespace}::{overload}", kernel("fake"), lib=library)
    if schema.kind == "in-place":
        library.impl(overload, kernel("functionalize"), "Functionalize")


def register() -> None:
    """Called at boot."""
    if (release := core.settings().release) == NEWEST:
        for schema in SCHEMAS:
            _define(schema)
        return
    from drynpu.ops import older

    for schema in _released():
        _define(older.as_released(schema, release))
    older.explain_arguments(_released(), release)
    older.explain_operators(release)


def exports() -> dict[str, Any]:
    """What `torch_npu` holds of this package, once it is registered."""
    vendors = [schema for schema in _released() if schema.namespace != "aten"]
    elsewhere = {name.removeprefix("npu::"): chip for name, chip in core.profile().of_kind("other-chip").items()}
    return {
        **DTYPE_CONSTANTS,
        **{name: missing.only_on(chip, f"torch_npu.{name}") for name, chip in elsewhere.items()},
        **{schema.name: getattr(getattr(torch.ops, schema.namespace), schema.name) for schema in vendors},
        "get_npu_format": get_npu_format,
    }
