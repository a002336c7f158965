"""For the few names whose source takes more parameters than the vendor's published schema lists."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def unpublished(*names: str) -> Callable[[_Callable], _Callable]:
    """These parameters work, and `inspect.signature` shows the schema's signature, without them."""

    def publish(function: _Callable) -> _Callable:
        signature = inspect.signature(function)
        published = [parameter for name, parameter in signature.parameters.items() if name not in names]
        function.__signature__ = signature.replace(parameters=published)  # type: ignore[attr-defined]
        return function

    return publish
