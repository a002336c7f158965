"""Tells the core which calls to ask about, and answers it."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from drynpu import core, enforce
from drynpu.ascend.profile import ANY, TAKES, Profile
from drynpu.ascend.rules import RULES
from drynpu.core.untraced import untraced
from drynpu.findings import locate, record
from drynpu.rules import evaluator
from drynpu.rules.predicates import PREDICATES
from drynpu.state import allocator_config

GATED: set[str] = set()  # the composites that go on to torch's steps, once they have been judged
# Told of each call that the core asks about, by its overload and arguments.
listener: ContextVar[Callable[[str, dict[str, Any]], None] | None] = ContextVar("listener", default=None)

_JUDGED = {*RULES, TAKES}
_FORMATS = {
    "Contiguous": torch.contiguous_format,
    "Preserve": torch.preserve_format,
    "ChannelsLast": torch.channels_last,
    "ChannelsLast3d": torch.channels_last_3d,
}
_library = torch.library.Library("drynpu", "IMPL")


def connect() -> None:
    _library.impl("judge", untraced(_judge), "CPU")
    _library.impl("refuse", untraced(_refuse), "CPU")
    record.on_change.append(core.native.forget_verdicts)
    atexit.register(core.native.forget_verdicts)  # before Python unmaps their counters


@cache
def layouts() -> dict[str, str]:
    """How the card lays out each operator's results, unless the run allows the CPU's strides."""
    choices = {} if enforce.is_allowed("contiguous-result") else core.profile().of_kind("layout")
    is_off = enforce.is_allowed("channels-last")
    return {name: choice for name, choice in choices.items() if not (is_off and choice == "no-channels-last")}


def install(profile: Profile) -> None:
    defined = set(torch._C._dispatch_get_all_op_names())  # a row may be for another release of torch
    for operator in sorted({*profile.rows, *PREDICATES}):
        overload = operator if operator == ANY else f"aten::{operator}"
        if overload not in defined and operator != ANY:
            continue
        rows, predicates = profile.rows.get(operator, ()), PREDICATES.get(operator, ())
        for row in (*rows, *(predicate.row for predicate in predicates)):
            kind, _, choice = row.effect.partition(":")
            if kind == "layout" and operator not in layouts():
                continue
            if kind in _JUDGED:
                reads_numbers = bool(predicates or row.alike) or (row.unpromoted and row.argument == ANY)
                core.native.watch(overload, row.argument, row.dtypes, row.max_rank, reads_numbers)
            if kind == "autocast":
                core.native.register_autocast(overload, choice)
            elif kind not in _JUDGED or kind == "host-fallback":
                core.native.choose(overload, kind if row.argument == ANY else f"{kind} {row.argument}", choice or "yes")
        is_whole = any(row.effect == "whole" for row in rows)
        is_judged = operator != ANY and (predicates or any(row.effect in _JUDGED for row in rows))
        if (is_whole or is_judged or operator in layouts()) and core.native.add_gate(overload) and not is_whole:
            GATED.add(overload)
    core.native.forget_verdicts()


def _judge(overload: str, arguments: dict[str, Any], in_backward: bool) -> tuple[Any, ...]:
    for name, value in arguments.items():
        if isinstance(value, str) and name.endswith(("dtype", "memory_format")):
            arguments[name] = _FORMATS.get(value) or getattr(torch, value)
    if listen := listener.get():
        listen(overload, arguments)
    operator = overload.removeprefix("aten::")
    findings = list(evaluator.evaluate(core.profile(), operator, arguments, in_backward))
    counters: list[int] = []
    record.take_counter()  # an earlier call's
    for rule, facts in findings:
        if error := enforce.refusal(rule, **facts):
            return type(error).__name__, str(error), [], True, [], None
        counters += record.take_counter()
    met = [finding.rule for finding in findings if enforce.is_in_force(finding.rule)]
    notes = [rule for rule in met if RULES[rule].severity == "note"]
    was_refused = evaluator.settles_steps(operator, arguments, findings)
    is_repeatable = notes == met and not any(finding.rule in enforce.SWITCHES for finding in findings)
    frames = locate.frames_to_the_users(sys._getframe().f_back) if counters else 0
    is_repeatable &= not (findings and torch._guards.TracingContext.try_get())
    return "", "", notes, was_refused, counters, frames if is_repeatable else None


def _refuse(rule: str, operator: str, detail: str) -> tuple[str, str]:
    name = evaluator.name_of(operator.removeprefix("aten::")) if "::" in operator else operator
    error = enforce.refusal(rule, operator=name, detail=detail, brief=detail.partition(" (")[0])
    if error and rule == "out-of-memory":
        for observer in allocator_config.out_of_memory_observers:
            observer(*core.native.last_refused_request())
    return (type(error).__name__, str(error)) if error else ("", "")
