"""Has a worker make the calls, and starts another whenever one dies, hangs or spoils its device."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from drynpu.errors import DrynpuError
from drynpu.recording import catalogue, processes
from drynpu.recording.catalogue import Trial
from drynpu.recording.file import Recording
from drynpu.recording.journal import Journal
from drynpu.recording.outcomes import CRASHED, HUNG

DEFAULT_TIMEOUT = 60
NO_DEVICE = 3  # the exit status of a worker that another would not outdo. Its last line says why
_SECONDS_TO_START = 600  # a dry run may have to build its device
_SECONDS_BETWEEN_LOOKS = 0.1
_MOST_LOSSES = 3  # of workers to one overload, whose other calls are then left untried
_MOST_IDLE_STARTS = 3

Progress = Callable[[int, int, str], None]


@dataclass
class Session:
    journal_file: Path
    operators: Sequence[str]
    timeout: float = DEFAULT_TIMEOUT
    simulate: Mapping[str, str] | None = None
    progress: Progress = lambda *_: None
    has_other_work: bool = False  # the journal also holds operators that were not asked for this time

    def run(self) -> Recording:
        """Goes on from what the journal holds."""
        journal = Journal(self.journal_file)
        with journal.file:
            try:
                fcntl.flock(journal.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DrynpuError(f"another `drynpu record` is writing {self.journal_file}. Wait for it.") from None
            except OSError:  # some network file systems have no locks
                pass
            self._complete(journal)
        assert journal.identity
        self.has_other_work = not {trial.operator for trial in journal.outcomes} <= {*self.operators}
        simulated, machine = journal.identity["simulated"], journal.identity["machine"]
        made = (trial for trial in catalogue.trials(self.operators) if journal.outcomes.get(trial))
        return Recording(simulated, machine, {trial: journal.outcomes[trial] for trial in made})

    def _complete(self, journal: Journal) -> None:
        journal.follow()
        if not journal.identity and journal.path.stat().st_size:
            raise DrynpuError(f"{journal.path} is in the way, and is no journal. Move it, or choose another name.")
        # Once may be the user's Ctrl-C. Twice, the call has probably taken the machine down.
        for trial in [trial for trial, times in journal.open_calls.items() if times > 1]:
            journal.end(trial, {"outcome": CRASHED})
        journal.follow()
        idle_starts = 0
        while (pending := self._pending(journal)) or not journal.identity:
            before = len(journal.outcomes)
            last_words = self._watch_a_worker(journal, pending)
            idle_starts = 0 if len(journal.outcomes) > before else idle_starts + 1
            if idle_starts == _MOST_IDLE_STARTS:
                raise DrynpuError(f"the npu does not work: {last_words}")

    def _pending(self, journal: Journal) -> list[Trial]:
        losses = Counter(
            trial.operator
            for trial, outcome in journal.outcomes.items()
            if outcome.get("outcome") in (CRASHED, HUNG) or outcome.get("poisoned")
        )
        trials = catalogue.trials(operator for operator in self.operators if losses[operator] < _MOST_LOSSES)
        return [trial for trial in trials if trial not in journal.outcomes]

    def _watch_a_worker(self, journal: Journal, pending: list[Trial]) -> str:
        task = {
            "journal": str(journal.path.absolute()),
            "identity": journal.identity,
            "trials": pending,
            "timeout": self.timeout,
            "parent": os.getpid(),
        }
        places = {operator: place for place, operator in enumerate(self.operators)}
        journal.current, status = None, None
        with processes.started("worker", task, self.simulate) as worker:
            deadline = time.monotonic() + _SECONDS_TO_START
            while status is None and time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = worker.popen.wait(_SECONDS_BETWEEN_LOOKS)
                if journal.follow():
                    deadline = time.monotonic() + (self.timeout if journal.current else _SECONDS_TO_START)
                if journal.current:
                    self.progress(places[journal.current.operator], len(places), journal.current.operator)
            last_words = worker.last_words() if status is not None else "it hangs"
        if status == NO_DEVICE:
            raise DrynpuError(last_words)
        if lost := journal.current:
            journal.end(lost, {"outcome": HUNG if status is None else CRASHED})
            journal.follow()
        return last_words
