"""What happens when a rule is met: a record, and a notice or a refusal."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch

from drynpu import core
from drynpu.ascend.rules import RULES, Rule
from drynpu.findings import record
from drynpu.findings.locate import Place
from drynpu.findings.policy import Policy
from drynpu.options import spelled

# The rules that hold only while a switch of the card's is on.
SWITCHES: dict[str, Callable[[], bool]] = {}
# Set by compile/: whether a rule is left for the code that is being traced to meet when it runs.
postpone: Callable[[str, dict[str, Any]], bool] | None = None


@cache
def policy() -> Policy:
    return Policy.read()


def is_allowed(rule: str) -> bool:
    return rule in policy().allowed


def is_switched_on(rule: str) -> bool:
    return rule not in SWITCHES or SWITCHES[rule]()


def is_in_force(rule: str) -> bool:
    return not is_allowed(rule) and is_switched_on(rule)


def refusal(name: str, place: Place | None = None, **facts: Any) -> Exception | None:
    """Records that a rule was met. Returns the error to raise, or nothing if the call is to go ahead.

    `facts` fill the rule's messages, and may replace its `code` and `cure`. `place` is the user's line, for a call that
    fails on another thread.
    """
    if postpone and RULES[name].has_result and postpone(name, facts):
        return None
    # Whatever can differ from one run to the next is decided from here on.
    if not is_in_force(name):
        return None
    if name == "host-fallback" and core.variable("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
        name = name if is_allowed("host-fallback-disabled") else "host-fallback-disabled"
    rule = replace(RULES[name], **{field: facts[field] for field in ("code", "cure") if field in facts})
    subject = f"{facts.get('operator', '')} {facts.get('dtype', '')}"
    keeps_going = record.add(rule, subject, lambda: rule.summary.format(**facts), [place] if place else _traced_lines())
    if rule.severity == "note" and rule.card_says:
        core.notice_once(rule.card_says.format(**facts))
    return rule.error(_error_text(rule, facts)) if rule.severity == "error" and not keeps_going else None


def refuse(name: str, **facts: Any) -> None:
    """Raises as the card does. Returns if the rule is a note or is allowed, or the run keeps going."""
    if error := refusal(name, **facts):
        raise error


def fail(name: str, **facts: Any) -> NoReturn:
    """`refuse`, for a rule whose calls have no result."""
    error = refusal(name, **facts)
    assert error
    raise error


def _error_code_line(code: str) -> str:
    """The line with which the vendor's errors end."""
    if not code or core.variable("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return ""
    where = f"PID:{os.getpid()}, Device:{core.native.current_card()}, RankID:{os.environ.get('RANK', -1)}"
    return f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} ({where}) {code}"


def _error_text(rule: Rule, facts: dict[str, Any]) -> str:
    said = (rule.card_says or rule.summary).format(**facts)
    return f"{said}{_error_code_line(rule.code)}\ndrynpu: {spelled(rule.cure)} [{rule.name}]"


def _traced_lines() -> Iterator[Place]:
    if torch._guards.TracingContext.try_get():
        for frame in reversed(torch._guards.TracingContext.extract_stack()):
            yield frame.filename, frame.lineno or 0
