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

from drynpu import compat
from drynpu.determinism import guard, levels, scope
from drynpu.import_hooks import when_imported

# What else the disk caches are to be keyed on, for a graph.
more_keys: list[Callable[[Any], Any]] = []


def apply() -> None:
    when_imported("torch._dynamo", _patch_dynamo)
    when_imported("torch._inductor.codecache", _key_caches_on_the_level)
    when_imported("torch.utils.checkpoint", _recompute_at_the_same_level)


def _recompute_at_the_same_level(checkpoint: Any) -> None:
    """A checkpoint runs its function again in the backward pass, when a scope around it has ended."""
    forward, generator = checkpoint.CheckpointFunction.forward, checkpoint._checkpoint_without_reentrant_generator

    @wraps(forward)
    def reentrant(ctx: Any, function: Any, /, *args: Any) -> Any:
        return forward(ctx, scope.at_this_level(function), *args)

    @wraps(generator)
    def without_reentry(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return generator(scope.at_this_level(function), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(reentrant)
    checkpoint._checkpoint_without_reentrant_generator = without_reentry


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


def _patch_dynamo(dynamo: ModuleType) -> None:
    _guard_every_frame(dynamo.output_graph.OutputGraph)
    _keep_the_guard_from_filters(dynamo.guards.CheckFunctionManager)
    _give_each_level_a_recompile_limit(dynamo.convert_frame)
    _put_scopes_in_graphs(dynamo)


def _guard_every_frame(output_graph: Any) -> None:
    """Among the ambient guards, it covers every backend."""
    add_ambient_guards = output_graph.init_ambient_guards

    def init_ambient_guards(self: Any) -> None:
        add_ambient_guards(self)
        guard.add_level_guard(self.guards)

    output_graph.init_ambient_guards = init_ambient_guards


def _keep_the_guard_from_filters(manager: Any) -> None:
    """`aot_compile`, and users who tune guards, drop those on global state."""
    build, signature = manager.__init__, inspect.signature(manager.__init__)

    @wraps(build)
    def build_with_level_guard(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        if guard_filter := bound.arguments.get("guard_filter_fn"):
            bound.arguments["guard_filter_fn"] = guard.keeping_level_guard(guard_filter)
        build(*bound.args, **bound.kwargs)

    manager.__init__ = build_with_level_guard


def _give_each_level_a_recompile_limit(convert_frame: Any) -> None:
    """Four levels would otherwise share the eight compilations after which a function runs eagerly."""
    measure, exceeds = convert_frame.compute_cache_size, convert_frame.exceeds_recompile_limit

    def compute_cache_size(frame: Any, entries: Any, *args: Any, **kwargs: Any) -> Any:
        size = measure(frame, entries, *args, **kwargs)
        own = filter(guard.counts_at_current_level, compat.cache_entries(entries))
        size.of_this_level = sum(torch._dynamo.cache_size._has_same_id_matched_objs(frame, entry) for entry in own)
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
    compile_graph = dynamo.output_graph.OutputGraph.call_user_compiler

    def call_user_compiler(self: Any, graph_module: Any, *args: Any, **kwargs: Any) -> Any:
        if not scope.levels_entered(graph_module):
            return compile_graph(self, graph_module, *args, **kwargs)
        return scope.unwinding(scope.unwinding(compile_graph)(self, graph_module, *args, **kwargs))

    dynamo.output_graph.OutputGraph.call_user_compiler = call_user_compiler
