"""Writes an API's test. One that is not called a skeleton was seen to pass, and to fail with each planted fault."""

from __future__ import annotations

import ast
import os
from pathlib import Path

from drynpu.consistency.checking.files import run_file
from drynpu.consistency.checking.invented import Invention
from drynpu.consistency.results import EmittedTest, Result, Run
from drynpu.consistency.submitting import composing
from drynpu.consistency.workers import Worker
from drynpu.errors import say
from drynpu.files import write_file

_MAX_REPAIRS = 4
_FAULTS = {"raises": "it raises", "wrong": "its result is wrong", "nothing": "it does nothing"}


def emit_test(result: Result, run: Run, worker: Worker, module: str, timeout: float, folder: Path) -> None:
    if result.bundled:
        files = {composing.folder_of(result.name) / path.name: path.read_text("utf-8") for path in result.bundled}
        texts, reason = {name: composing.from_bundled(text) for name, text in files.items()}, ""
    else:
        text, reason = "", _why_there_is_none(run)
        if not reason:
            text, reason = _proven(result.name, module, run.invention, worker, timeout)
        if reason:
            specimens = composing.chosen(run.invention.specimens)[:2] if run.verdict == "consistent" else []
            text = composing.compose(result.name, module, specimens, " ".join(reason.split())[:600])
        texts = {composing.file_of(result.name): text}
    for name, text in texts.items():
        path = folder / name
        if not os.path.lexists(path):
            write_file(path, text)
        elif not path.is_file() or path.read_bytes() != text.encode():
            say(f"{path} exists and differs, so it was kept. Move it away to get a new one.")
            continue
        result.emitted.append(path)
    if result.emitted:
        result.emitted_test = EmittedTest(result.emitted[0], bool(reason), reason)


def _why_there_is_none(run: Run) -> str:
    invention = run.invention
    if run.verdict == "inconsistent":
        return "the API differs on the npu, so a right test of it fails there."
    if any(specimen.notices for specimen in invention.specimens):
        is_on_device = any(one.on_device for one in invention.outcomes)
        return "" if is_on_device or not run.takes_tensors else "no call with tensors on the device could be written."
    if aside := [one.message for one in invention.outcomes if one.status == "skipped"]:
        return f"no call that was invented can be compared with the CPU's: {aside[0]}"
    return f"none of {invention.tried} invented calls works: {invention.reason}"


def _proven(api: str, module: str, invention: Invention, worker: Worker, timeout: float) -> tuple[str, str]:
    """The test's text, or else why it is not good enough."""
    text = composing.compose(api, module, composing.chosen(invention.specimens))
    for _ in range(_MAX_REPAIRS):
        name = Path(composing.file_of(api).name)
        found = run_file(worker, name, timeout, source=text, faults=invention.faults, api=api, module=module)
        if found.passes:
            unnoticed = [_FAULTS[fault] for fault in invention.faults if fault not in found.notices]
            return text, f"the calls that were found do not notice when {' or '.join(unnoticed)}." * bool(unnoticed)
        if not (text := _without(text, found.failed_lines)):
            break
    return (
        "",
        f"what was written fails: {next((one.message for one in found.outcomes if one.message), 'it has no test')}",
    )


def _without(text: str, failed: list[int]) -> str:
    """A fact may hold only in a process of its own. Its assertion goes, or else its whole test."""
    lines = text.splitlines(keepends=True)
    [tests] = [node.body for node in ast.parse(text).body if isinstance(node, ast.ClassDef) and node.name[:4] == "Test"]
    dropped: set[int] = set()
    kept = len(tests)
    for test in tests:
        if here := [line for line in failed if test.lineno <= line <= (test.end_lineno or 0)]:
            assert isinstance(test, ast.FunctionDef)
            stated = [node for node in test.body if lines[node.lineno - 1].lstrip().startswith("self.assert")]
            guilty = [node for node in stated if node.lineno <= here[0] <= (node.end_lineno or 0) and len(stated) > 2]
            gone = (guilty or [test])[0]
            kept -= gone is test
            dropped.update(range(gone.lineno, (gone.end_lineno or 0) + 1 + (gone is test)))
    return "".join(line for number, line in enumerate(lines, 1) if number not in dropped) if dropped and kept else ""
