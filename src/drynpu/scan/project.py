"""Scans the files under some paths."""

from __future__ import annotations

import gc
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from drynpu.ascend.porting import PORTING_RULES
from drynpu.consistency.audit.reading import read_source
from drynpu.errors import DrynpuError
from drynpu.findings.baseline import fingerprint
from drynpu.findings.report import Finding, Report, Scanned
from drynpu.scan.name_checks import NameChecks
from drynpu.scan.names import Project
from drynpu.scan.source import Source
from drynpu.scan.string_checks import StringChecks

_RULES = {rule.name: rule for rule in PORTING_RULES}


class _Checker(NameChecks, StringChecks):
    pass


def scan(paths: Sequence[str], *, transfer: bool = False, allowed: Iterable[str] = ()) -> Report:
    for name in paths:
        if not os.path.exists(name):
            raise DrynpuError(f"cannot scan {name!r}: it does not exist.")
    found: dict[str, list[Finding]] = {}
    skipped: dict[str, str] = {}
    # A syntax tree has no cycles, and collecting while one grows takes a third of the time.
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in paths:
                _scan_project(Project(Path(os.path.abspath(name))), transfer, found, skipped)
    finally:
        gc.enable()
    if not (found or skipped):
        raise DrynpuError(f"there is no Python file in {', '.join(paths)}.")
    findings = [finding for group in found.values() for finding in group if finding.rule not in allowed]
    return Report(findings=findings, scanned=Scanned(len(found), dict(sorted(skipped.items()))))


def _scan_project(project: Project, transfer: bool, found: dict[str, list[Finding]], skipped: dict[str, str]) -> None:
    skipped.update({str(project.folder / name): reason for name, reason in project.unlisted.items()})
    for file in project.files:
        with _or_skipped(str(project.folder / file), found, skipped) as path:
            source = Source(_read(path))
            project.learn(file, source.tree)
            found[path] = _findings(path, source, _Checker(source, project, file, transfer))
    # Few files take a part of CUDA from another, and only now is it known which names do.
    if names := project.follow_imports():
        mention = re.compile(rf"(?:{'|'.join(names)})\b")
        for file in (file for file in project.files if str(project.folder / file) in found):
            with _or_skipped(str(project.folder / file), found, skipped) as path:
                if mention.search(_read(path).replace("torch.cuda", "")):
                    source = Source(_read(path))
                    found[path] = _findings(path, source, _Checker(source, project, file, transfer))


@contextmanager
def _or_skipped(path: str, found: dict[str, list[Finding]], skipped: dict[str, str]) -> Iterator[str]:
    try:
        yield path
    except (OSError, SyntaxError, ValueError, LookupError, RecursionError, MemoryError, SystemError) as error:
        found.pop(path, None)
        skipped[path] = _reason(error)


def _findings(path: str, source: Source, checker: _Checker) -> list[Finding]:
    findings = []
    for line, name, detail in checker.check():
        rule = _RULES[name]
        findings.append(Finding(name, rule.severity, rule.summary.format(detail=detail), path, line, 1, rule.cure))
        findings[-1].fingerprint = fingerprint(source.lines[line - 1])
    return findings


def _read(path: str) -> str:
    if path.endswith(".ipynb"):
        raise ValueError("it is a notebook; convert it to a script first")
    return read_source(path)


def _reason(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return error.msg + (f" on line {error.lineno}" if error.lineno else "")
    if isinstance(error, OSError | ValueError | LookupError):
        return getattr(error, "strerror", None) or str(error)[:300]
    return "it is nested too deeply"
