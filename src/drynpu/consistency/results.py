"""What was found out about each API, and what follows from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drynpu.consistency.audit.coverage import Coverage, Suite
from drynpu.consistency.checking.files import Examination
from drynpu.consistency.checking.invented import Invention
from drynpu.consistency.checking.limits import Limit
from drynpu.consistency.running import Outcome
from drynpu.consistency.support import Support

CONSISTENT, CHECK_FAILED, BAD_INPUT = 0, 1, 2
_VERDICTS = ("inconsistent", "inconclusive", "consistent", "unverified")  # the first that any environment has, stands


@dataclass
class Run:
    """An API's checks in one environment."""

    environment: dict[str, Any]
    available: bool  # whether this torch has the API
    outcomes: list[Outcome] = field(default_factory=list)
    set_aside: list[Outcome] = field(default_factory=list)  # calls that show nothing, either way
    watched: list[Outcome] = field(default_factory=list)  # the tests that were run for their calls
    limits: list[Limit] = field(default_factory=list)
    invention: Invention = field(default_factory=Invention)
    own_tests: list[Examination] = field(default_factory=list)

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    @property
    def takes_tensors(self) -> bool:
        return any(outcome.takes_tensors for outcome in self.outcomes + self.set_aside)

    @property
    def proofs(self) -> list[Outcome]:
        """Where the API itself was called, with its tensors on the device if it takes any, and matched the CPU."""
        passed = [outcome for outcome in self.outcomes if outcome.status == "passed"]
        return [outcome for outcome in passed if (outcome.on_device if self.takes_tensors else outcome.matched)]

    @property
    def verdict(self) -> str:
        failures = [outcome for outcome in self.outcomes if outcome.status == "failed"]
        causes = {failure.cause for failure in failures}
        if "api" in causes:
            return "inconsistent"
        if causes & {"unknown", "own"} or (failures and not self.proofs):
            return "inconclusive"
        return "consistent" if self.proofs else "unverified"


@dataclass(frozen=True)
class EmittedTest:
    file: Path
    is_skeleton: bool
    reason: str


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
    emitted_test: EmittedTest | None = None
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
    def device_use(self) -> str:
        ran = [outcome for outcome in self.outcomes if outcome.status != "skipped" or outcome.moved]
        if any(outcome.touched for outcome in ran + [one for run in self.runs or [] for one in run.set_aside]):
            return "tensor"
        # Only a call that was seen to work shows that the API needs no device.
        return "none" if any(run.proofs for run in self.runs or []) else "unknown"

    @property
    def verdict(self) -> str:
        return min((run.verdict for run in self.runs or []), key=_VERDICTS.index, default="unverified")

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
        upstream = [outcome for outcome in self.outcomes if outcome.job.kind == "upstream" and not outcome.job.watched]
        # A test that passes on the CPU and fails on the npu is doing its job.
        usable = [one for one in upstream if not one.moved and "passed" in (one.status, one.on_cpu)]
        idle = {one.case for run in self.runs or [] for one in run.watched if one.status == "passed" and not one.calls}
        usable = [one for one in usable if one.cause in ("", "api", "unknown") and one.case not in idle]
        if any(run.takes_tensors for run in self.runs or []) or any(outcome.moved for outcome in upstream):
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
        if any(result.verdict in _VERDICTS[:2] for result in self.results):
            return CHECK_FAILED
        is_mistyped = any(result.status in ("misspelt", "invalid") for result in self.results)
        is_any_known = any(result.exists or result.is_known_elsewhere for result in self.results)
        return BAD_INPUT if is_mistyped or not is_any_known else CONSISTENT
