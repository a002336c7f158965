"""AOTInductor is refused: its libraries run without Python, so they would compute on the host, past every rule."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves


def refuse_to_compile() -> NoReturn:
    raise NotImplementedError(
        "drynpu does not implement AOTInductor (aoti_compile_and_package, aot_compile) for the npu. "
        "Run the exported program's module(), or pass that to torch.compile."
    )


def host_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the calls of a loaded library, which would take the card's memory for the host's."""

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in tree_leaves((args, kwargs))):
            raise NotImplementedError(
                "This AOTInductor model was not compiled for the npu, and was given an npu tensor."
            )
        return function(*args, **kwargs)

    return checked
