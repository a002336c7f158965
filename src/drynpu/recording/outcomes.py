"""What became of one call. Only codes and names are taken from an error, since its text holds paths."""

from __future__ import annotations

import re
from typing import Any

Outcome = dict[str, Any]

RAN = "ran"
REFUSED = "refused"  # for its arguments, before anything ran
FAILED = "failed"  # for any other cause, or an unknown one
CRASHED, HUNG = "crashed", "hung"
UNPLACED = "unplaced"  # its inputs could not be put on the card
KINDS = (RAN, REFUSED, FAILED, CRASHED, HUNG, UNPLACED)
BAD_PARAMETER = 161002

_PARTS = {
    "kernel": r"\bcall (aclnn\w{1,80}) failed",
    "adapter": r"\b(ERR\d{5}) [A-Z]+ ",
    "rule": r"(?m)^drynpu: .* \[([a-z0-9-]{1,60})\]$",
}
# Ascend/pytorch, NPUException.cpp: an operator's invalid parameter, type or value, and an unsupported feature.
_ADAPTERS_CHECKS = ("ERR01001", "ERR01002", "ERR01003", "ERR01007")


def of_error(error: Exception) -> Outcome:
    text = str(error)
    found: Outcome = {name: match[1] for name, pattern in _PARTS.items() if (match := re.search(pattern, text))}
    if code := re.search(r"error code(?: is|:) ?(\d{1,9})", text):
        found["code"] = int(code[1])
    if listed := re.search(r"dtype support list \[([\w, ]*)\]", text):
        found["takes"] = re.findall(r"DT_\w{1,30}", listed[1])
    if "code" in found:
        is_refusal = found["code"] == BAD_PARAMETER
    else:  # the phrase is that of torch's macro for dtypes, which the adapter uses too
        is_refusal = found.get("adapter") in _ADAPTERS_CHECKS or "not implemented for '" in text
    kind = next(each for each in type(error).__mro__ if each.__module__.partition(".")[0] in ("builtins", "torch"))
    return {"outcome": REFUSED if is_refusal else FAILED, "error": kind.__name__, **found}


def described(outcome: Outcome) -> str:
    details = [outcome.get("kernel"), outcome.get("code") or outcome.get("adapter") or outcome.get("error")]
    details += [outcome.get("late") and "on synchronising", outcome.get("poisoned") and "and so did all after it"]
    return outcome["outcome"] + (f" ({', '.join(str(each) for each in details if each)})" if any(details) else "")  # type: ignore[no-any-return]
