"""What happens when a rule is met: a record, and a notice or a refusal."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

import torch

from drynpu.ascend.rules import RULES, Rule
from drynpu.device import core
from drynpu.device.runtime import options
from drynpu.findings import record
from drynpu.findings.locate import Place
from drynpu.findings.policy import Policy
from drynpu.options import spelled

# Set by compile/: whether a rule is left for the code that is being traced to meet when it runs.
postpone: Callable[[str, dict[str, Any]], bool] | None = None


@cache
def policy() -> Policy:
    return Policy.read()


def is_allowed(rule: str) -> bool:
    return rule in policy().allowed


def meet(name: str, place: Place | None = None, **facts: Any) -> str:
    """Records that a rule was met. Returns the error to raise, or nothing if the call is to go ahead.

    `place` is the user's line, for a call that fails on another thread.
    """
    if postpone and RULES[name].has_result and postpone(name, facts):
        return ""
    # Whatever can differ from one run to the next is decided from here on.
    if is_allowed(name) or (name == "complex-jit" and options.is_jit_compile_false()):
        return ""
    if name == "host-fallback" and os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
        name = name if is_allowed("host-fallback-disabled") else "host-fallback-disabled"
    rule, subject = RULES[name], f"{facts.get('operator', '')} {facts.get('dtype', '')}"
    keeps_going = record.add(rule, subject, lambda: rule.summary.format(**facts), [place] if place else _traced_lines())
    if rule.severity == "note" and rule.card_says:
        core.notice_once(rule.card_says.format(**facts))
    return _error_text(rule, facts) if rule.severity == "error" and not keeps_going else ""


def refuse(name: str, **facts: Any) -> None:
    """Raises as the card does. Returns if the rule is allowed, or the run keeps going."""
    if text := meet(name, **facts):
        raise RULES[name].error(text)


def fail(name: str, **facts: Any) -> NoReturn:
    """`refuse`, for a rule whose calls have no result."""
    raise RULES[name].error(meet(name, **facts))


def _error_code_line(code: str) -> str:
    """The line with which the vendor's errors end."""
    if not code or os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return ""
    where = f"PID:{os.getpid()}, Device:{core.ask('current_card')[0]}, RankID:{os.environ.get('RANK', -1)}"
    return f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} ({where}) {code}"


def _error_text(rule: Rule, facts: dict[str, Any]) -> str:
    said = (rule.card_says or rule.summary).format(**facts)
    return f"{said}{_error_code_line(rule.code)}\ndrynpu: {spelled(rule.cure)} [{rule.name}]"


def _traced_lines() -> Iterator[Place]:
    if torch._guards.TracingContext.try_get():
        for frame in reversed(torch._guards.TracingContext.extract_stack()):
            yield frame.filename, frame.lineno or 0
