"""A line before each call and one after it, so that the death of a worker, or of the whole command, loses one call."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from drynpu.recording.catalogue import Trial
from drynpu.recording.outcomes import Outcome


class Journal:
    """Whoever holds one may append to the file, and `follow` what others have appended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity: dict[str, Any] | None = None  # of the device and of the catalogue
        self.outcomes: dict[Trial, Outcome] = {}
        self.open_calls: Counter[Trial] = Counter()  # how often each was begun, of those that never ended
        self.current: Trial | None = None
        self._read = 0
        self.file = path.open("a+b", buffering=0)

    def begin(self, trial: Trial) -> None:
        self._append({"begin": trial})

    def end(self, trial: Trial, outcome: Outcome) -> None:
        self._append({"end": trial, "with": outcome})

    def identify(self, identity: dict[str, Any]) -> None:
        self._append({"identity": identity})

    def _append(self, event: dict[str, Any]) -> None:
        # The first newline ends a line that a power cut or a full disk has torn.
        self.file.write(f"\n{json.dumps(event)}\n".encode())

    def follow(self) -> bool:
        """Whether there was anything new."""
        self.file.seek(self._read)
        whole_lines = self.file.read().rpartition(b"\n")[0]
        self._read += len(whole_lines)
        for line in whole_lines.split(b"\n"):
            try:
                self._take(json.loads(line) if line else {})
            except (ValueError, TypeError, KeyError):  # a torn line, whose call is then made again
                continue
        return bool(whole_lines)

    def _take(self, event: dict[str, Any]) -> None:
        if "identity" in event:
            self.identity = event["identity"]
        elif "begin" in event:
            self.current = Trial(*event["begin"])
            self.open_calls[self.current] += 1
        elif "end" in event:
            trial, self.current = Trial(*event["end"]), None
            self.outcomes[trial] = event["with"]
            del self.open_calls[trial]
