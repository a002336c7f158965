"""What was found out about each API, and what follows from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drynpu.consistency.audit.coverage import Coverage, Suite
from drynpu.consistency.running import Outcome
from drynpu.consistency.support import Support

CONSISTENT, CHECK_FAILED, BAD_INPUT = 0, 1, 2


@dataclass
class Run:
    """An API's checks in one environment."""

    environment: dict[str, Any]
    available: bool  # whether this torch has the API
    outcomes: list[Outcome] = field(default_factory=list)

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)


@dataclass
class Result:
    """A field that is None was not asked for."""

    api: str  # as it was typed
    name: str  # in full; empty if what was typed is no name
    exists: bool = False
    suggestions: list[str] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)  # kind, signature, description, value and private
    coverage: Coverage | None = None
    support: Support | None = None
    runs: list[Run] | None = None
    bundled: list[Path] = field(default_factory=list)  # the files of its bundled checks
    tests_left_out: int = 0
    emitted: list[Path] = field(default_factory=list)
    is_known_elsewhere: bool = False  # to the suite or the vendor's docs

    @property
    def status(self) -> str:
        if self.exists:
            return "found"
        if not self.name:
            return "invalid"
        return "misspelt" if self.suggestions and not self.is_known_elsewhere else "absent"

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for run in self.runs or [] for outcome in run.outcomes]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def device_use(self) -> str:
        ran = [outcome for outcome in self.outcomes if outcome.status != "skipped" or outcome.moved]
        if any(outcome.touched for outcome in ran):
            return "tensor"
        # A test that failed may not have got as far as the device.
        return "none" if any(outcome.status == "passed" for outcome in ran) else "unknown"

    @property
    def verdict(self) -> str:
        if any(failure.on_cpu == "passed" for failure in self.failures):
            return "inconsistent"
        if self.failures:
            return "inconclusive"
        return "consistent" if any(outcome.status == "passed" for outcome in self.outcomes) else "unverified"

    @property
    def actions(self) -> list[str]:
        if not self.exists:
            return []
        actions = []
        if self.coverage:
            actions.append(self._upstream_action(self.coverage) if self.coverage.direct else "add-test")
        is_exempt = self.about.get("private") or self.device_use == "none"
        if self.support and self.support.answer() == "unlisted" and not is_exempt:
            actions.append("add-docs")
        if self.verdict == "inconsistent":
            actions.append("fix-api")
        return actions

    def _upstream_action(self, coverage: Coverage) -> str:
        upstream = [outcome for outcome in self.outcomes if outcome.job.kind == "upstream"]
        # A test that passes on the CPU and fails on the npu is doing its job.
        usable = [one for one in upstream if not one.moved and "passed" in (one.status, one.on_cpu)]
        if self.device_use == "tensor" and any(outcome.moved for outcome in upstream):
            usable = [outcome for outcome in usable if outcome.touched or outcome.status == "failed"]
        is_in_tables = any(evidence.how == "table" for evidence in coverage.direct)
        return "reuse-upstream-test" if usable or is_in_tables else "adapt-upstream-test"


@dataclass
class Report:
    command: str
    results: list[Result]
    torch: str = ""  # the version that names were looked up in
    suite: Suite | None = None
    docs: str = ""  # the support table's source
    docs_release: str = ""
    environments: list[dict[str, Any]] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        if any(result.failures for result in self.results):
            return CHECK_FAILED
        is_mistyped = any(result.status in ("misspelt", "invalid") for result in self.results)
        is_any_known = any(result.exists or result.is_known_elsewhere for result in self.results)
        return BAD_INPUT if is_mistyped or not is_any_known else CONSISTENT
