"""Compares two traces of one call: the facts before it and after each step, and what it raised."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

Trace = dict[str, Any]  # snapshots, raised, and perhaps died and moments
Key = tuple[int, str]  # a snapshot's number, and an expression

RAISES = "the outcome"
_NUMBER = re.compile(r"(?<![\w.])(-?\d+\.?\d*(?:e[-+]?\d+)?)")
_INCIDENTAL = {
    r"[^\s\"'=(]*/drynpu-check-\w+": "<scratch>",
    r"\b0x[0-9a-f]{6,}": "<address>",
    r"\bsnippet[\d_]*": "<module>",
    r",\s*device='\w+(:\d+)?'|(?<=torch)\.(npu|cuda|meta)(?=\.\w+(Tensor|Storage))|, index=0": "",
    r"(?i)\b(cpu|npu|cuda|meta|privateuse1)(:\d+)?\b": "<device>",
    r"(?i)gloo|hccl": "<backend>",
}
_LOOSER = {"torch.float16": 1e-2, "torch.bfloat16": 5e-2}
_SIGMAS = 6


def normal(text: str) -> str:
    """Without what has to differ between two processes or devices."""
    for pattern, replacement in _INCIDENTAL.items():
        text = re.sub(pattern, replacement, text)
    return text


def is_private(expression: str) -> bool:
    return bool(re.search(r"\._(?!_)|^sys\.modules", expression))


def is_of_result(expression: str) -> bool:
    return bool(re.match(r"(\w+\()*(result|output|entered|printed|logs)\b", expression))


def _is_close(one: float, other: float, tolerance: float) -> bool:
    if isinstance(one, float) or isinstance(other, float):
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance) or (one != one and other != other)
    return one == other


def _same_text(one: str, other: str, tolerance: float) -> bool:
    parts = [_NUMBER.split(normal(text)) for text in (one, other)]
    if len(parts[0]) != len(parts[1]) or parts[0][::2] != parts[1][::2]:
        return False
    return all(
        a == b
        or (not (a.lstrip("-").isdigit() or b.lstrip("-").isdigit()) and _is_close(float(a), float(b), tolerance))
        for a, b in zip(parts[0][1::2], parts[1][1::2], strict=True)
    )


def is_same(expected: Any, actual: Any, tolerance: float, with_values: bool = True) -> bool:
    if expected == actual:
        return True
    if type(expected) is not type(actual):
        return False
    if isinstance(expected, list):  # of attributes, to which a device may add
        return {*expected} <= {*actual}
    if isinstance(expected, str):
        return _same_text(expected, actual, tolerance) or not with_values
    if any(expected.get(key) != actual.get(key) for key in ("dtype", "shape", "requires_grad")):
        return False
    if not with_values or expected["values"] is None or actual["values"] is None:
        return True
    tolerance = max(tolerance, _LOOSER.get(expected["dtype"], 0))
    pairs = zip(*([*one["values"], one.get("mean", 0)] for one in (expected, actual)), strict=False)
    return all(_is_close(a, b, tolerance) for a, b in pairs)


def shown(fact: Any) -> str:
    if isinstance(fact, dict):
        values = [round(x, 5) if isinstance(x, float) else x for x in fact["values"] or []]
        listed = f"{str(values[:8])[:-1]}{', ...' * (len(values) > 8)}]"
        tracked = ", requires_grad" * fact["requires_grad"]
        return f"{fact['dtype'].removeprefix('torch.')}{fact.get('shape', '')} {listed} on {fact['device']}{tracked}"
    return "missing" if fact is None else str(fact)[:200]


def fact_at(trace: Trace, key: Key) -> Any:
    return trace["snapshots"][key[0]]["facts"].get(key[1]) if key[0] < len(trace["snapshots"]) else None


def tensor_devices(trace: Trace, count: int | None = None) -> set[str]:
    """Of the call's arguments and results, in the first `count` snapshots."""
    return {device for snapshot in trace["snapshots"][:count] for device in snapshot["devices"]}


def is_random(expected: Trace, actual: Trace) -> bool:
    """Whether numbers were drawn on the device, which has a generator of its own."""
    pairs = zip(expected["snapshots"], actual["snapshots"], strict=False)
    return any("npu" in b.get("drew", ()) or (a.get("drew") and not b.get("drew")) for a, b in pairs)


@dataclass
class Comparison:
    differences: dict[Key, str] = field(default_factory=dict)
    unlike_inputs: dict[Key, str] = field(default_factory=dict)
    ignored: set[Key] = field(default_factory=set)  # it differed before the call, or is said to be incidental


def compare(expected: Trace, actual: Trace, tolerance: float, ignored: Collection[Key] = ()) -> Comparison:
    found = Comparison(ignored={*ignored})
    with_values = not is_random(expected, actual)
    before: set[str] = {expression for number, expression in ignored if number == 0}
    for number, (mine, theirs) in enumerate(zip(expected["snapshots"], actual["snapshots"], strict=False)):
        facts, others = (one["facts"] | one.get("baseline", {}) for one in (mine, theirs))
        for expression, fact in facts.items():
            key, other = (number, expression), others.get(expression)
            # Facts are cut off at a count, so a missing one says nothing, unless it is a variable's own.
            is_whole = re.fullmatch(r"\w+|type\(\w+\)\.__name__|result is \w+", expression)
            item = re.fullmatch(r"type\((result\[\d+\])\)\.__name__", expression)
            other = "None" if item and others.get(item[1]) == "None" else other  # which has no fact of its class
            if expression in before or key in ignored:
                found.ignored.add(key)
            elif (other is not None or is_whole or expression in mine.get("baseline", ())) and not is_same(
                fact, other, tolerance, with_values or not number or bool(is_whole and other is None)
            ):
                other = others.get(re.sub(r"^type\((\w+)\).*", r"\1", expression)) if other is None else other
                said = f"{expression} is {shown(other)}, and on the CPU {shown(fact)}"
                if number:
                    found.differences[key] = said
                else:
                    before.add(expression)
                    found.ignored.add(key)
                    if not is_private(expression) and not re.match(r"(\w+\()*torch\.|vars\(", expression):
                        found.unlike_inputs[key] = said
    for name, (mean, variance) in expected.get("moments", {}).items():
        other, spread = actual.get("moments", {}).get(name, (mean, 0))
        if abs(mean - other) > _SIGMAS * math.sqrt(variance + spread) + 10 * tolerance and (1, name) not in ignored:
            found.differences[1, name] = f"over many seeds, {name} is {other:.3g}, and on the CPU {mean:.3g} (as asinh)"
    if said := _endings_differ(expected, actual):
        found.differences = {(min(len(expected["snapshots"]), len(actual["snapshots"])), RAISES): said}
    return found


def _endings_differ(expected: Trace, actual: Trace) -> str:
    mine, theirs = expected["raised"], actual["raised"]
    if mine and theirs and len(expected["snapshots"]) == len(actual["snapshots"]) and mine["type"] == theirs["type"]:
        return ""
    said = [f"raises {one['message']}" if one else "works" for one in (theirs, mine)]
    return f"on the CPU it {said[1][:300]}, and on the npu it {said[0]}" if mine or theirs else ""
