"""For Python that stands in for one of the card's kernels. `native/kernel_scope.h` says what that changes."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from torch import Tensor

from drynpu import core
from drynpu.core.untraced import untraced

_Steps = TypeVar("_Steps", bound=Callable[..., Any])


def one_kernel(steps: _Steps) -> _Steps:
    """The tensors that `steps` returns, alone or in a sequence, are charged to the card when it ends."""

    @wraps(steps)
    def run(*args: Any, **kwargs: Any) -> Any:
        results, mark = None, core.native.enter_kernel()
        try:
            return (results := steps(*args, **kwargs))
        finally:
            values = results if isinstance(results, tuple | list) else (results,)
            core.native.leave_kernel(mark, [value for value in values if isinstance(value, Tensor)])

    return cast(_Steps, untraced(run))
