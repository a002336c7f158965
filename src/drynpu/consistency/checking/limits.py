"""Errors and differences that are no fault of the API: a limit of the card, of the dry run, or of the check."""

from __future__ import annotations

import re
from dataclasses import dataclass

from drynpu.consistency.support import Support

_RULE = re.compile(r"drynpu: (.*) \[([\w-]+)\]\s*$", re.MULTILINE)
_DRY_RUNS_GAP = re.compile(r"not implemented in drynpu|Could not run '[^']*' with arguments from the '\w+' backend")
_ABOUT_A_DTYPE = re.compile(r"DT_[A-Z]+|dtype|data ?type|not implemented for", re.IGNORECASE)
_PLACEMENT = re.compile(
    r"same device|two devices|different devices|(be|on|to|for|only|expected|1D|a|dense) '?CPU\b|to numpy|device type"
    r"|cannot pin|\bcuda\b|Input type .* and weight type",
    re.IGNORECASE,
)
_REFUSED = "drynpu refuses this in a check"


@dataclass(frozen=True)
class Limit:
    name: str  # the dry run's rule, or what the vendor's page says
    says: str
    is_a_rule: bool = False


class Limits:
    def __init__(self, support: Support, is_simulated: bool) -> None:
        self._support, self._is_simulated = support, is_simulated

    def behind(self, error: str, dtypes: set[str]) -> Limit | None:
        """The documented limit that explains an error of a call on these dtypes."""
        if rule := _RULE.search(error):
            return Limit(rule[2], f"{error.partition(chr(10))[0][:200]} ({rule[1]})", is_a_rule=True)
        support = self._support
        if any(one.kind == "cpu-only" for one in support.restrictions):
            return Limit("cpu-only", "the vendor's docs say that it is supported on the CPU only")
        if support.answer() == "unsupported":
            return Limit("unsupported", f"the vendor's docs list it as unsupported on {support.family}")
        lacking = {term for one in support.restrictions if one.kind == "no-dtypes" for term in one.terms} & dtypes
        lacking |= dtypes - {*support.dtypes} if support.dtypes else set()
        if lacking and _ABOUT_A_DTYPE.search(error):
            return Limit("dtype", f"the vendor's docs do not list {', '.join(sorted(lacking))} for it")
        return None

    def excuse(self, error: str) -> str:
        """Why an error says nothing of the card."""
        if self._is_simulated and _DRY_RUNS_GAP.search(error):
            return "the dry run lacks what it needs, which says nothing of the card"
        return "a check may not do that" if _REFUSED in error else ""


def is_about_placement(error: str) -> bool:
    """Whether it says that a tensor is on the wrong device, as it would on any accelerator."""
    return bool(_PLACEMENT.search(error))


def is_narrowed(expected: object, actual: object) -> bool:
    """A card has no float64, and gives float32 in its place."""
    pair = [fact["dtype"] if isinstance(fact, dict) else fact for fact in (expected, actual)]
    return pair in (["torch.float64", "torch.float32"], ["torch.complex128", "torch.complex64"])


NARROWED = Limit("float64", "the card has no float64, and gives float32 in its place")
