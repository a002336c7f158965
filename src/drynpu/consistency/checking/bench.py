"""The two processes that are compared, and what is known of the API in hand."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from drynpu.consistency.checking.convicting import Finding, Judge
from drynpu.consistency.checking.limits import Limit
from drynpu.consistency.running import Outcome
from drynpu.consistency.workers import Worker


@dataclass
class Bench:
    cpu: Worker  # it has no device
    npu: Worker
    judge: Judge
    module: str  # to import for the API
    timeout: float
    limits: list[Limit] = field(default_factory=list)  # that were met
    _spare: tuple[Worker, Worker] | None = None

    @property
    def task(self) -> dict[str, Any]:
        return {"api": self.judge.api, "module": self.module}

    @property
    def spare(self) -> tuple[Worker, Worker]:
        """Two more, in which a difference has to repeat."""
        self._spare = self._spare or (self.cpu.another(), self.npu.another())
        return self._spare

    def close(self) -> None:
        for worker in self._spare or ():
            worker.stop()

    def enter(self, finding: Finding, outcome: Outcome) -> None:
        """Writes a call that does not match into its outcome."""
        if finding.limit and finding.limit.name not in [limit.name for limit in self.limits]:
            self.limits.append(finding.limit)
        if finding.status == "differs":
            outcome.status, outcome.message, outcome.on_cpu, outcome.cause = "failed", finding.reason, "passed", "api"
        elif finding.status == "set aside" and outcome.status == "skipped":
            outcome.message, outcome.cause = finding.reason, "limit" if finding.limit else ""
