"""The vendor's Dynamo backends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from drynpu import core

VENDOR_BACKENDS = ("npu", "npugraph_ex", "npugraphs")


def graph_backend(
    graph_module: torch.fx.GraphModule, inputs: list[Any], *, name: str, **settings: Any
) -> Callable[..., Any]:
    """On the card these capture the device's own kernels, so here they run a traced graph on the device.

    Their modes and options tune capture and memory reuse, and change no value.
    """
    from drynpu.compile import engine

    if (release := core.settings().release).lacks(f"backend {name}"):
        raise RuntimeError(f"Invalid backend: {release.explain(f'backend {name}', f'the backend {name}')}")
    if name == "npugraph_ex":
        return engine.compile_graph(graph_module, inputs, config=engine.NpugraphExConfig(), **settings)
    if name == "npu":
        return engine.compile_graph(graph_module, inputs, config=engine.TorchairConfig())
    compiled: Callable[..., Any] = torch._dynamo.lookup_backend("aot_eager")(graph_module, inputs)
    return compiled
