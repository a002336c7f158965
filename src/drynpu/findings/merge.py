"""Merges what every process of a run recorded."""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drynpu.findings import fit, spool
from drynpu.findings.record import TIMELINE_WORDS
from drynpu.findings.report import CardUse, Finding, Report


def merge(folder: Path, report: Report, keep_going: bool) -> bool:
    """Fills in the report, and returns whether a record of the run's own was lost.

    What a launcher inside the job found is listed too. That one has set its own exit status by it, so it fails this
    run only if this one keeps going as well.
    """
    merger, lost = _Merger(report), False
    for part in spool.with_inner(folder):
        try:
            merger.read(part, can_fail=part == folder or keep_going)
            loss = spool.loss(part)
        except (OSError, ValueError, LookupError, TypeError):
            loss = spool.loss(part) or f"a record in {part} is damaged"
        report.incomplete = report.incomplete or loss
        report.stopped = report.stopped or spool.stop_in(part)
        lost |= bool(loss) and (part == folder or keep_going)
    merger.finish()
    return lost


class _Merger:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._findings: dict[tuple[Any, ...], Finding] = {}
        self._has_passed: dict[str, bool] = {}

    def read(self, folder: Path, can_fail: bool) -> None:
        for entry in (entry for path in folder.glob("*.tests") for entry in _entries(path)):
            self._has_passed[entry["test"]] = self._has_passed.get(entry["test"], True) and not entry["failed"]
        for stem in sorted({path.stem for suffix in ("jsonl", "counts") for path in folder.glob(f"*.{suffix}")}):
            self._read_process(folder / f"{stem}.jsonl", can_fail)

    def _read_process(self, path: Path, can_fail: bool) -> None:
        process: dict[str, Any] = {}
        counts = _words(path.with_suffix(".counts"))
        for entry in _entries(path):
            if "pid" in entry:
                process = entry
                self._report.shapes_only |= entry["shapes_only"]
            elif "allocates" in entry:
                continue
            elif "card" in entry:
                words = _words(path.with_suffix(f".card{entry['card']}"))
                if len(words) == TIMELINE_WORDS and words[0]:
                    self._report.memory.append(_card_use(entry, process["pid"], words))
                    if len(sheet := _words(path.with_suffix(f".sheet{entry['card']}"))) == fit.SHEET_WORDS:
                        lines = {each["allocates"]: each["where"] for each in _entries(path) if "allocates" in each}
                        fit.describe(self._report.memory[-1], sheet, lines)
            else:
                count = counts[entry["slot"]] if entry["slot"] < len(counts) else 0
                if "finding" in entry:
                    self._add(entry, max(count, 1), process["rank"] or "", can_fail)
                elif count:
                    self._add_calls(entry["calls"], entry["name"], count)

    def _add_calls(self, kind: str, name: str, count: int) -> None:
        if name:
            counts = vars(self._report.exercised)[kind]
            counts[name] = counts.get(name, 0) + count
        else:
            self._report.exercised.other_operators += count

    def _add(self, entry: dict[str, Any], count: int, rank: str, can_fail: bool) -> None:
        new = Finding(count=0, **entry["finding"])
        fails, new.fails = new.fails and can_fail, False
        key = new.rule, entry["subject"], new.file, new.line, new.library_file, new.library_line
        finding = self._findings.setdefault(key, new)
        finding.count += count
        finding.fails |= fails
        finding.kept_going |= new.kept_going
        if test := entry["test"]:
            finding.tests[test] = finding.tests.get(test, 0) + count
        if rank.isdecimal():
            finding.ranks = sorted({*finding.ranks, int(rank)})

    def finish(self) -> None:
        report = self._report
        report.findings = list(self._findings.values())
        report.kept_going = any(finding.kept_going for finding in report.findings)
        job_passed = report.exit_status == 0
        for finding in report.findings:
            tests_passed = bool(finding.tests) and all(self._has_passed.get(test) for test in finding.tests)
            was_raised = finding.severity == "error" and not (finding.kept_going or finding.fails)
            finding.expected = was_raised and (job_passed or tests_passed)
        start = min((use.timeline[0][0] for use in report.memory), default=0)
        for use in report.memory:
            for point in (*use.timeline, *use.parts_timeline):
                point[0] = max(round(point[0] - start, 4), 0)
        report.fit = fit.judge(report)


def _card_use(entry: dict[str, Any], pid: int, words: array[int]) -> CardUse:
    start, width, peak_allocated, peak_reserved = words[:4]
    spans = (words[index : index + 3] for index in range(4, len(words) - 1, 3))
    timeline: list[list[float]] = [[(start + n * width) / 1e9, *span] for n, span in enumerate(spans) if span[2]]
    return CardUse(
        entry["card"], pid, entry["capacity"], peak_allocated, peak_reserved, timeline or [[start / 1e9, 0, 0, 0]]
    )


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    # What follows the last newline is still being written, or its writer has told of the loss.
    return map(json.loads, path.read_bytes().split(b"\n")[:-1])


def _words(path: Path) -> array[int]:
    data = path.read_bytes() if path.exists() else b""
    return array("q", data[: len(data) // 8 * 8])
