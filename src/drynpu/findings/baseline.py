"""The findings of an earlier report, known again by their rule, their file and the text of their line."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from drynpu.errors import DrynpuError
from drynpu.findings import spool
from drynpu.findings.report import REPORT_VERSION, BaselineEntry, Report

MAX_BYTES = 2**29
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


def fingerprint(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()[:16]


@lru_cache(maxsize=4096)
def _checkout_of(folder: str) -> str | None:
    if os.path.lexists(os.path.join(folder, ".git")):
        return folder
    return _checkout_of(parent) if (parent := os.path.dirname(folder)) != folder else None


def portable_paths(file: str, roots: Iterable[str]) -> list[str]:
    """From site-packages or its git checkout; with neither, from each of `roots` that holds it."""
    if not os.path.isabs(file):
        return [file]
    if installed := _INSTALLED.match(file):
        return [file[installed.end() :]]
    path, checkout = Path(file), _checkout_of(os.path.dirname(file))
    within = [root for root in ([checkout] if checkout else roots) if path.is_relative_to(root)]
    return [str(path.relative_to(root)) for root in within] or [file]


@dataclass(frozen=True)
class _Known:
    entry: BaselineEntry
    file: str | None
    kept_going: bool


class Baseline:
    def __init__(self, path: Path, roots: list[str]) -> None:
        self._roots = roots
        # By rule and fingerprint; for a report from before fingerprints, by rule and line.
        self._known: dict[tuple[str, str | int | None], list[_Known]] = {}
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
            self._take(json.loads(data))
        except OSError as error:
            raise DrynpuError(f"cannot read the baseline {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            cure = "Write it again with --report, as a .json file."
            raise DrynpuError(f"the baseline {path} is damaged, or no JSON report ({error}). {cure}") from None

    def _take(self, report: Any) -> None:
        if _field(report, "version", int) != REPORT_VERSION:
            raise ValueError(f"it has version {report['version']}, and this drynpu reads {REPORT_VERSION}")
        for finding in _field(report, "findings", list):
            rule, file = _field(finding, "rule", str), _field(finding, "file", str | None)
            line = _field(finding, "line", int | None)
            entry = BaselineEntry(rule, _field(finding, "path", str | None, file), line)
            kept_going = finding.get("kept_going", report.get("kept_going")) is True
            key = rule, _field(finding, "fingerprint", str, "") or line
            self._known.setdefault(key, []).append(_Known(entry, file, kept_going))

    def _at(self, rule: str, file: str | None, line: int | None, fingerprint: str) -> list[_Known]:
        file = file or None
        paths = portable_paths(file, self._roots) if file else []
        same_text, same_line = (self._known.get((rule, key), ()) for key in (fingerprint, line or None))
        return [
            *(known for known in same_text if known.file == file or known.entry.path in paths),
            *(old for old in same_line if old.file == file or str(old.file).endswith(tuple(f"/{p}" for p in paths))),
        ]

    def kept_going_at(self, rule: str, file: str, line: int, fingerprint: str) -> bool:
        return any(known.kept_going for known in self._at(rule, file, line, fingerprint))

    def accept(self, report: Report) -> None:
        unseen = {known.entry for group in self._known.values() for known in group}
        for finding in report.findings:
            found = self._at(finding.rule, finding.file, finding.line, finding.fingerprint)
            finding.accepted = bool(found)
            unseen.difference_update(known.entry for known in found)
        if not report.incomplete:
            report.no_longer_found = sorted(unseen, key=lambda entry: (entry.path or "", entry.line or 0, entry.rule))

    def leave_in(self, folder: Path) -> None:
        """For the run's processes."""
        try:
            (folder / spool.BASELINE).write_bytes(pickle.dumps(self))
        except OSError as error:
            raise DrynpuError(f"cannot write in {folder}: {error.strerror}. Set TMPDIR.") from None


def left_in(folder: Path) -> Baseline | None:
    # Only our own: a process may outlive its run, and anyone could then make a folder of that name.
    with contextlib.suppress(OSError), open(folder / spool.BASELINE, "rb") as file:
        if os.fstat(file.fileno()).st_uid == os.getuid():
            baseline: Baseline = pickle.load(file)
            return baseline
    return None


def _field(record: Any, name: str, kind: Any, default: Any = ...) -> Any:
    if not (isinstance(record, dict) and isinstance(value := record.get(name, default), kind)):
        raise ValueError(f"it has no valid `{name}`")
    return value
