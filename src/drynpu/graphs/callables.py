"""`make_graphed_callables`: a function or module whose forward and backward each replay a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from drynpu.graphs.graph import NPUGraph, graph
from drynpu.state.capture import misuse


class _Graphed:
    def __init__(self, function: Callable[..., Any], samples: Sequence[Any], allow_unused_input: bool) -> None:
        self.function, self.samples, self.allow_unused_input = function, samples, allow_unused_input
        self.inputs: list[Tensor] = pytree.arg_tree_leaves(*samples)
        self.parameters = list(function.parameters()) if isinstance(function, Module) else []
        self.forward_graph, self.backward_graph = NPUGraph(), NPUGraph()
        if not all(isinstance(value, Tensor) for value in self.inputs):
            misuse("sample_args for each callable must contain only Tensors.")

    def warm_up(self) -> None:
        outputs = pytree.tree_leaves(self.function(*self.samples))
        self._gradients(outputs, [torch.zeros_like(output) for output in outputs])

    def capture(self, pool: Any) -> None:
        with graph(self.forward_graph, pool):
            outputs, self.structure = pytree.tree_flatten(self.function(*self.samples))
        self.output_grads = [torch.zeros_like(output) if output.requires_grad else None for output in outputs]
        with graph(self.backward_graph, pool):
            self.input_grads = self._gradients(outputs, self.output_grads)
        self.outputs = [output.detach() for output in outputs]

    def __call__(self, *arguments: Any) -> Any:
        values = *pytree.arg_tree_leaves(*arguments), *self.parameters
        outputs = _Replay.apply(self, *values)  # type: ignore[no-untyped-call]
        return pytree.tree_unflatten(outputs, self.structure)

    def _gradients(self, outputs: Sequence[Tensor], grads: Sequence[Any]) -> list[Tensor | None]:
        """One for each input and parameter."""
        sources = [*self.inputs, *self.parameters]
        pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
        if not pairs:
            return [None] * len(sources)
        roots, root_grads = zip(*pairs, strict=True)
        wanted = [source for source in sources if source.requires_grad]
        found = iter(torch.autograd.grad(roots, wanted, root_grads, allow_unused=self.allow_unused_input))
        return [next(found) if source.requires_grad else None for source in sources]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *values: Tensor) -> tuple[Tensor, ...]:
        ctx.graphed = graphed
        _fill(graphed.inputs, values)
        graphed.forward_graph.replay()
        return tuple(output.detach() for output in graphed.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _fill(ctx.graphed.output_grads, grads)
        ctx.graphed.backward_graph.replay()
        return None, *(None if grad is None else grad.detach() for grad in ctx.graphed.input_grads)


def _fill(buffers: Sequence[Tensor | None], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=False):
        if buffer is not None and buffer.data_ptr() != value.data_ptr():
            buffer.copy_(value)


def _check_module(module: Module) -> None:
    if module._backward_hooks or module._forward_hooks or module._forward_pre_hooks:
        misuse("Modules must not have hooks registered at the time they are passed. Add them afterwards.")
    if any(buffer.requires_grad for buffer in module.buffers()):
        misuse("In a graphed module only parameters may be trainable, and a buffer has requires_grad.")


def _install(module: Module, graphed: _Graphed) -> Module:
    """The graph holds one of training and eval, so the other keeps the module's own forward."""
    own_forward, training = module.forward, module.training
    module.forward = lambda *arguments: (graphed if module.training == training else own_forward)(*arguments)
    return module


def make_graphed_callables(
    callables: Any, sample_args: Any, num_warmup_iters: int = 3, allow_unused_input: bool = False, pool: Any = None
) -> Any:
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        misuse("make_graphed_callables does not support the autocast caching. Set `cache_enabled=False`.")
    if not isinstance(callables, tuple):
        return make_graphed_callables((callables,), (sample_args,), num_warmup_iters, allow_unused_input, pool)[0]
    for function in callables:
        if isinstance(function, Module):
            _check_module(function)
    everyone = [_Graphed(*pair, allow_unused_input) for pair in zip(callables, sample_args, strict=True)]
    for graphed in everyone:
        for _ in range(num_warmup_iters):
            graphed.warm_up()
        graphed.capture(pool)
    return tuple(_install(each.function, each) if isinstance(each.function, Module) else each for each in everyone)
