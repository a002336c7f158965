"""Inductor's code in a shapes-only run. Its kernels work on bare addresses, so none is built or run.

A graph runs twice instead. Operator by operator, off the books, it gives the values of its small and integer results.
As the generated code, with empty kernels, it allocates and frees just what it would with true values.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from drynpu.core.kernel_scope import one_kernel
from drynpu.shapes import notes
from drynpu.shapes.bridge import is_hollow, without_repeats


def build_no_kernels(async_compile: Any) -> None:
    async_compile.AsyncCompile.cpp_pybinding = lambda *_, **__: lambda *_: None


def run_graphs_twice(compile_fx: Any) -> None:
    generate = compile_fx.fx_codegen_and_compile
    # Code from these would come without its graph.
    torch._inductor.config.fx_graph_cache = torch._inductor.config.fx_graph_remote_cache = False
    torch._functorch.config.enable_autograd_cache = False

    @wraps(generate)
    def fx_codegen_and_compile(graph_module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        untouched = GraphModule(graph_module, copy.deepcopy(graph_module.graph))
        with torch._inductor.config.patch(cpp_wrapper=False):
            compiled = generate(graph_module, *args, **kwargs)
        compiled.current_callable = _twice(untouched, compiled.current_callable, list(compiled.mutated_input_idxs))
        return compiled

    compile_fx.fx_codegen_and_compile = fx_codegen_and_compile


def _twice(graph: GraphModule, generated: Callable[[list[Any]], Any], mutated: Sequence[int]) -> Any:
    def run(inputs: list[Any]) -> Any:
        values: list[Any] = []
        with torch.no_grad():
            one_kernel(lambda: values.extend(value if _has_data(value) else None for value in graph(*inputs)))()
            kept = [(inputs[index], inputs[index].clone()) for index in mutated if _has_data(inputs[index])]
            with notes.silenced():
                outputs = generated(inputs)
            for target, value in [*kept, *zip(outputs, values, strict=True)]:
                if _has_data(target) and value is not None and target.data_ptr() != value.data_ptr():
                    without_repeats(target.data, target).copy_(without_repeats(value, target))
        return outputs

    return run


def _has_data(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() and is_hollow(value))
