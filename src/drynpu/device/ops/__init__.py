"""The vendor's own operators, one family a module. Each is a plan, which validates, and a plain formula.

Formulas compute with aten operators on the npu tensors, so that they obey the deterministic level.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from drynpu.ascend.dtypes import DTYPE_CONSTANTS
from drynpu.ascend.operators import SCHEMAS, Schema
from drynpu.ascend.other_chips import OTHER_CHIPS
from drynpu.device import missing
from drynpu.device.ops.formats import get_npu_format
from drynpu.device.untraced import untraced

_library = torch.library.Library("npu", "FRAGMENT")


@cache
def _kernels(overload: str) -> Any:
    """Imported at the first call, to keep the start quick."""
    from drynpu.device.ops.families import OPERATORS
    from drynpu.device.ops.kernels import Kernels

    return Kernels(OPERATORS[overload])


def define(schema: Schema, kernels_of: Callable[[str], Any]) -> None:
    """`kernels_of` is not asked until the operator is first called."""
    overload = schema.overload

    def kernel(role: str) -> Callable[..., Any]:
        return untraced(lambda *args, **kwargs: getattr(kernels_of(overload), role)(*args, **kwargs))

    _library.define(schema.text, tags=[torch.Tag.nondeterministic_seeded] if schema.kind == "random" else [])
    if schema.kind == "composite":
        _library.impl(overload, kernel("composite"), "CompositeImplicitAutograd")
        return
    _library.impl(overload, kernel("device"), "PrivateUse1")
    _library.impl(overload, kernel("autograd"), "Autograd", with_keyset=True)
    torch.library.register_fake(f"npu::{overload}", kernel("fake"), lib=_library)


def register() -> None:
    """Called at boot."""
    for schema in SCHEMAS:
        define(schema, _kernels)


def exports() -> dict[str, Any]:
    """What `torch_npu` holds of this package, once it is registered."""
    return {
        **DTYPE_CONSTANTS,
        **{name: missing.only_on(chip, f"torch_npu.{name}") for name, chip in OTHER_CHIPS.items()},
        **{schema.name: getattr(torch.ops.npu, schema.name) for schema in SCHEMAS},
        "get_npu_format": get_npu_format,
    }
