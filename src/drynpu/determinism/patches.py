"""Every change that the levels make to torch's own names, each with its reason.

They are made when Dynamo or Inductor is imported: importing either takes seconds.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from drynpu import compat
from drynpu.determinism import guard, levels, scope
from drynpu.patching import COMPILE, INDUCTOR, SCOPE_IN_TRAINING, patch, require

_ANY_COMPILING = "torch.compile"

# What else the disk caches are to be keyed on, for a graph.
more_keys: list[Callable[[Any], Any]] = []


def apply() -> None:
    patch("torch._dynamo", COMPILE, _guard_every_frame)
    patch("torch._dynamo", COMPILE, _keep_the_guard_from_filters)
    patch("torch._dynamo", COMPILE, _put_scopes_in_graphs)
    patch("torch._dynamo", _ANY_COMPILING, _see_each_graph)
    patch("torch._dynamo", "a recompile limit for each level", _give_each_level_a_recompile_limit)
    patch("torch._inductor.codecache", INDUCTOR, _key_caches_on_the_level)
    patch("torch.utils.checkpoint", SCOPE_IN_TRAINING, _recompute_at_the_same_level)


def _recompute_at_the_same_level(checkpoint: Any) -> None:
    """A checkpoint runs its function again in the backward pass, when a scope around it has ended."""

    def at_this_level(take_function: Any) -> Any:
        return wraps(take_function)(
            lambda owner, function, *args: take_function(owner, scope.at_this_level(function), *args)
        )

    checkpoint.CheckpointFunction.forward = staticmethod(at_this_level(checkpoint.CheckpointFunction.forward))
    checkpoint._CheckpointFrame.__init__ = at_this_level(checkpoint._CheckpointFrame.__init__)


def patch_npu_deterministic_level_cache_keys() -> None:
    """The device does this by itself when Inductor loads; calling it again changes nothing."""
    from torch._inductor import codecache

    _key_caches_on_the_level(codecache)


@cache
def _key_caches_on_the_level(codecache: ModuleType) -> None:
    """AOTAutogradCacheDetails derives from this class, so both disk caches get the level."""
    collect = codecache.FxGraphHashDetails.__init__

    @wraps(collect)
    def collect_with_level(self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        collect(self, gm, *args, **kwargs)
        self.npu_keys = [key_of(gm) for key_of in more_keys]
        self.npu_deterministic_level = levels.current_level()

    codecache.FxGraphHashDetails.__init__ = collect_with_level


def _guard_every_frame(dynamo: Any) -> None:
    """Among the ambient guards, it covers every backend."""
    output_graph = dynamo.output_graph.OutputGraph
    add_ambient_guards = output_graph.init_ambient_guards

    def init_ambient_guards(self: Any) -> None:
        require(_ANY_COMPILING)
        add_ambient_guards(self)
        guard.add_level_guard(self.guards)

    output_graph.init_ambient_guards = init_ambient_guards


def _keep_the_guard_from_filters(dynamo: Any) -> None:
    """`aot_compile`, and users who tune guards, drop those on global state."""
    manager = dynamo.guards.CheckFunctionManager
    build, signature = manager.__init__, inspect.signature(manager.__init__)

    @wraps(build)
    def build_with_level_guard(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        if guard_filter := bound.arguments.get("guard_filter_fn"):
            bound.arguments["guard_filter_fn"] = guard.keeping_level_guard(guard_filter)
        build(*bound.args, **bound.kwargs)

    manager.__init__ = build_with_level_guard


def _give_each_level_a_recompile_limit(dynamo: Any) -> None:
    """Four levels would otherwise share the eight compilations after which a function runs eagerly."""
    convert_frame, is_alike = dynamo.convert_frame, dynamo.cache_size._has_same_id_matched_objs
    measure, exceeds = convert_frame.compute_cache_size, convert_frame.exceeds_recompile_limit

    def compute_cache_size(frame: Any, entries: Any, *args: Any, **kwargs: Any) -> Any:
        size = measure(frame, entries, *args, **kwargs)
        own = filter(guard.counts_at_current_level, compat.cache_entries(entries))
        size.of_this_level = sum(is_alike(frame, entry) for entry in own)
        return size

    # Only the limit sees the smaller count: the whole one is what makes Dynamo log a recompilation.
    def exceeds_recompile_limit(size: Any, *args: Any, **kwargs: Any) -> Any:
        count = getattr(size, "of_this_level", size.num_cache_entries_with_same_id_matched_objs)
        return exceeds(replace(size, num_cache_entries_with_same_id_matched_objs=count), *args, **kwargs)

    convert_frame.compute_cache_size = compute_cache_size
    convert_frame.exceeds_recompile_limit = exceeds_recompile_limit


def _put_scopes_in_graphs(dynamo: Any) -> None:
    for function in (scope.enter_scope, scope.exit_scope):
        dynamo.allow_in_graph(function)
        torch.fx.node.has_side_effect(function)
        # AOTAutogradCache skips a graph that calls a function which is not on this list.
        dynamo.trace_rules.torch_non_c_binding_in_graph_functions[f"{function.__module__}.{function.__name__}"] = (
            dynamo.variables.TorchInGraphFunctionVariable
        )


def uses_card(graph_module: torch.fx.GraphModule, inputs: Any = ()) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph_module.graph.nodes]
    return any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in tree_leaves([inputs, values]))


def _see_each_graph(dynamo: Any) -> None:
    """Whatever the backend."""
    compile_graph = dynamo.output_graph.OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, graph_module: Any, *args: Any, **kwargs: Any) -> Any:
        if uses_card(graph_module):
            require(COMPILE)
            if getattr(self.compiler_fn, "__name__", "") == "inductor":  # in case its own entry has gone
                require(INDUCTOR)
        if not scope.levels_entered(graph_module):
            return compile_graph(self, graph_module, *args, **kwargs)
        return scope.unwinding(scope.unwinding(compile_graph)(self, graph_module, *args, **kwargs))

    dynamo.output_graph.OutputGraph.call_user_compiler = call_user_compiler
