"""What a run does about rules. Child processes get it through the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from drynpu.ascend.rules import parse_rule_names
from drynpu.settings import is_on


@dataclass(frozen=True)
class Policy:
    allowed: frozenset[str]
    keep_going: bool

    @classmethod
    def read(cls, allow: Iterable[str] | None = None, keep_going: bool = False) -> Policy:
        """Rules that are given add to those in the environment."""
        given = [allow] if isinstance(allow, str) else allow or ()
        return cls(
            parse_rule_names([*given, os.environ.get("DRYNPU_ALLOW", "")]), is_on("DRYNPU_KEEP_GOING", keep_going)
        )

    def export(self) -> None:
        if self.allowed:
            os.environ["DRYNPU_ALLOW"] = ",".join(sorted(self.allowed))
        if self.keep_going:
            os.environ["DRYNPU_KEEP_GOING"] = "1"
