"""What compiled code depends on that torch's disk caches do not know of."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drynpu import core, version
from drynpu.compile import lines
from drynpu.enforce import policy
from drynpu.state import options


def key_of(graph_module: Any) -> tuple[Any, ...]:
    """A note that is allowed can change what is traced, as the downcast of float64 does."""
    # Dynamo's graph gives `drynpu::apply_rule` nodes their lines. The graphs made from it hold those that they need.
    nodes = graph_module.graph.nodes if isinstance(graph_module, torch.fx.GraphModule) else ()
    is_dynamos = any("example_value" in node.meta for node in nodes)
    switches = options.are_compatible_impl_enabled(), options.is_jit_compile_false()  # they choose a composite's steps
    rules = core.profile().digest, sorted(policy().allowed), switches
    return _revision(), *rules, is_dynamos and lines.of_graph(graph_module)


@cache
def _revision() -> str:
    """Of the package's code and facts, which a clone changes without changing the version."""
    digest = hashlib.sha256()
    for path in sorted(Path(version.__file__).parent.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()
