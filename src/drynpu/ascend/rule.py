"""What is known about one difference between the card and the CPU."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Literal["error", "note"]
    basis: Literal["source", "run", "recording", "report", "docs", "inferred"]
    evidence: str
    summary: str  # one line, with fields for the facts
    cure: str
    card_says: str = ""  # the card's key phrases, where they are not the summary
    code: str = ""
    error: type[Exception] = RuntimeError  # MemoryError stands for torch's own
    has_result: bool = True  # False for a call that is wrong on any device, which cannot be allowed
    fails_run: bool = False  # even if the program catches the error, or never sees it
