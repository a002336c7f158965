"""Charges the card for the buffers of Inductor's code, which allocates them as the host's."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from drynpu.compile.opaque import NAMESPACE
from drynpu.core.aliases import on_card


class _State(threading.local):
    card: int | None = None


_state = _State()


@contextlib.contextmanager
def generating_for(card: int) -> Iterator[None]:
    before, _state.card = _state.card, card
    try:
        yield
    finally:
        _state.card = before


def charge(results: Any, card: int) -> None:
    """Called by generated code. The results stay in the ledger until they are freed. A scalar may be the host's."""
    values = results if isinstance(results, tuple | list) else (results,)
    on_card([value for value in values if isinstance(value, Tensor) and value.dim() and not value.is_mkldnn], card)


def imports() -> str:
    return "" if _state.card is None else f"from {__name__} import charge as charge_card"


def line_for(buffer: Any) -> str:
    """The line of generated code, if any, that follows the one which makes `buffer`."""
    return "" if _state.card is None else f"charge_card({buffer.get_name()}, {_state.card})"


def returns_new_memory(op: Any) -> bool:
    """An opaque operator's results are where they belong already."""
    if not isinstance(op, OpOverload) or op.namespace == NAMESPACE or op._schema.is_mutable:
        return False
    return bool(op._schema.returns) and not any(result.alias_info for result in op._schema.returns)
