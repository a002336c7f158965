"""Merges what every process of a run recorded."""

from __future__ import annotations

import contextlib
import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drynpu.findings.record import TIMELINE_WORDS


@dataclass
class Finding:
    rule: str
    severity: str
    message: str
    file: str | None
    line: int | None
    count: int
    cure: str
    tests: dict[str, int] = field(default_factory=dict)  # its count in each
    ranks: list[int] = field(default_factory=list)


@dataclass
class CardUse:
    """By one process."""

    card: int
    pid: int
    capacity: int
    peak_allocated: int
    peak_reserved: int
    # Seconds since the run's first allocation, the most allocated then, what stayed allocated, and reserved.
    timeline: list[list[float]]


@dataclass
class Report:
    findings: list[Finding]
    memory: list[CardUse]
    kept_going: bool  # past a refusal

    def count(self, severity: str) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    def fullest_cards(self) -> list[CardUse]:
        """For each card, the process that used most of it."""
        by_card = {use.card: use for use in sorted(self.memory, key=lambda use: use.peak_reserved)}
        return [by_card[card] for card in sorted(by_card)]


def merge(spool: Path) -> Report:
    findings: dict[tuple[Any, ...], Finding] = {}
    report = Report([], [], False)
    for path in sorted(spool.glob("*.jsonl")):
        process: dict[str, Any] = {}
        counts = _words(path.with_suffix(".counts"))
        for entry in _entries(path):
            if "pid" in entry:
                process = entry
            elif "card" in entry:
                words = _words(path.with_suffix(f".card{entry['card']}"))
                if len(words) == TIMELINE_WORDS and words[0]:
                    report.memory.append(_card_use(entry, process["pid"], words))
            else:
                _add(findings, entry, max(counts[entry["slot"]], 1) if counts else 1, process.get("rank") or "")
                report.kept_going |= entry["kept_going"]
    report.findings = sorted(
        findings.values(), key=lambda f: (f.severity != "error", f.file or "", f.line or 0, f.rule)
    )
    start = min((use.timeline[0][0] for use in report.memory), default=0)
    for use in report.memory:
        for point in use.timeline:
            point[0] = round(point[0] - start, 4)
    return report


def _add(findings: dict[tuple[Any, ...], Finding], entry: dict[str, Any], count: int, rank: str) -> None:
    new = Finding(
        entry["rule"],
        entry["severity"],
        entry["message"],
        entry["file"] or None,
        entry["line"] or None,
        0,
        entry["cure"],
    )
    finding = findings.setdefault((new.rule, entry["subject"], new.file, new.line), new)
    finding.count += count
    if test := entry["test"]:
        finding.tests[test] = finding.tests.get(test, 0) + count
    if rank.isdecimal():
        finding.ranks = sorted({*finding.ranks, int(rank)})


def _card_use(entry: dict[str, Any], pid: int, words: array[int]) -> CardUse:
    start, width, peak_allocated, peak_reserved = words[:4]
    spans = (words[index : index + 3] for index in range(4, len(words), 3))
    timeline: list[list[float]] = [[(start + n * width) / 1e9, *span] for n, span in enumerate(spans) if span[2]]
    return CardUse(
        entry["card"], pid, entry["capacity"], peak_allocated, peak_reserved, timeline or [[start / 1e9, 0, 0, 0]]
    )


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_text(encoding="ascii", errors="replace").splitlines():
        with contextlib.suppress(json.JSONDecodeError):  # cut short by a kill
            yield json.loads(line)


def _words(path: Path) -> array[int]:
    data = path.read_bytes() if path.exists() else b""
    return array("q", data[: len(data) // 8 * 8])
