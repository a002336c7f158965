"""Decides on the calls that the native core's screen has picked out."""

from __future__ import annotations

from typing import Any

import torch

from drynpu.ascend import rules
from drynpu.device import core
from drynpu.device.rules.enforce import is_allowed, meet
from drynpu.device.untraced import untraced

APPLIES = "applies"  # the answer for a note that changes what the call does
_KERNEL_NAMES = {"copy": "aclnnInplaceCopy", "fill": "aclnnInplaceFillScalar", "zero": "aclnnInplaceZero"}

_library = torch.library.Library("drynpu", "FRAGMENT")


def register() -> None:
    _library.define("judge(str rule, str operator, str dtypes, int rank, str detail) -> str")
    _library.impl("judge", untraced(judge), "CPU")
    for operator in rules.WHOLE.split():
        core.call("run_whole", operator)
    for operator, limits in rules.limits().items():
        for limit in limits:
            core.call("watch", operator, ",".join(limit.dtypes), limit.max_rank)


def judge(rule: str, operator: str, dtypes: str, rank: int, detail: str) -> str:
    """An error's text, APPLIES, or nothing. With no `rule`, the table of limits decides."""
    if not rule:
        return apply_limits(operator, dtypes.split(","), rank)
    if not _holds(rule, operator, detail):
        return ""
    refusal = meet(rule, dtype=dtypes, detail=detail, brief=detail.partition(" (")[0], **_facts(operator, rank))
    return APPLIES if rules.RULES[rule].severity == "note" and not is_allowed(rule) else refusal


def _facts(operator: str, rank: int) -> dict[str, Any]:
    kernel = _KERNEL_NAMES.get(operator) or "aclnn" + operator.title().replace("_", "")
    full_name = operator if "::" in operator else f"aten::{operator}"
    return {"operator": operator, "full_name": full_name, "kernel": kernel, "rank": rank}


def apply_limits(operator: str, dtypes: list[str], rank: int) -> str:
    """The error's text, if a limit refuses the call."""
    for limit, dtype in rules.limits_met(operator, dtypes, rank):
        accepted = f", should be in dtype support list [{limit.accepted},]" if limit.accepted else ""
        if refusal := meet(limit.rule, dtype=dtype, accepted=accepted, **_facts(operator, rank)):
            return refusal
    return ""


def _holds(rule: str, operator: str, detail: str) -> bool:
    if rule == "device-mismatch":  # the vendor's tests write to a host tensor through indices on the card
        return not (operator == "_index_put_impl" and "and cpu! (when checking argument 'self'" in detail)
    if rule == "sparse-kernel":
        return operator in rules.SPARSE_PRODUCTS.split()
    return True
