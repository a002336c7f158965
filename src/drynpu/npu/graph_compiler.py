"""Ways into the `npugraph_ex` backend other than `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from drynpu.compile.backends import graph_backend


def compile_fx(gm: torch.fx.GraphModule, example_inputs: Any = None, options: Any = None) -> Callable[..., Any]:
    return gm if example_inputs is None else graph_backend(gm, example_inputs, name="npugraph_ex", options=options)


def cache_compile(
    func: Callable[..., Any],
    *,
    dynamic: bool = True,
    cache_dir: str | None = None,
    global_rank: int | None = None,
    tp_rank: int | None = None,
    pp_rank: int | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """The card's cache saves compile time and changes no value. Here nothing is written, and each process compiles."""
    return torch.compile(func, backend="npugraph_ex", dynamic=dynamic, fullgraph=True, options=kwargs.get("options"))
