"""Patterns that a program asks the graph engines to replace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import pattern_matcher

from drynpu.compile import engine

_patterns = pattern_matcher.PatternMatcherPass()
engine.pattern_passes.append(_patterns.apply)


def _return_true(match: pattern_matcher.Match) -> bool:
    return True


def register_replacement(
    search_fn: Any,
    replace_fn: Any,
    example_inputs: Any,
    trace_fn: Any = pattern_matcher.fwd_only,
    extra_check: Callable[[pattern_matcher.Match], bool] = _return_true,
    search_fn_pattern: Any = None,
    scalar_workaround: Any = None,
    skip_duplicates: bool = False,
) -> None:
    pattern_matcher.register_replacement(
        *(search_fn, replace_fn, example_inputs, trace_fn, _patterns, extra_check),
        scalar_workaround=scalar_workaround,
        search_fn_pattern=search_fn_pattern,
        skip_duplicates=skip_duplicates,
    )
