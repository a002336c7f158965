"""A recording as a layer of the profile.

The dry run makes the recorded calls itself, and the layer is the difference. So where the card agrees with a rule, the
rule stays, with its finer conditions and its cure. That takes a while, so the layer is kept in the cache.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drynpu.ascend.profile import Layer, Profile, Row
from drynpu.cache import cache_folder, spare_folder, why_unwritable
from drynpu.errors import DrynpuError, say
from drynpu.files import write_file
from drynpu.findings.report import RecordingUsed
from drynpu.native_build import device_library
from drynpu.recording import differences, file, processes
from drynpu.recording.differences import Difference
from drynpu.recording.file import Recording
from drynpu.recording.session import Progress, Session
from drynpu.settings import Settings
from drynpu.torch_install import find_torch

_PACKAGE = Path(__file__).parents[1]
_DECIDING_PARTS = ("ascend", "core", "ops", "probing", "recording", "rules")


@dataclass(frozen=True)
class Replay:
    simulated: bool
    machine: dict[str, Any]
    layer: Layer


def row_from(cells: Sequence[Any]) -> Row:
    """As JSON has it."""
    return Row._make(tuple(cell) if isinstance(cell, list) else cell for cell in cells)


def _simulation(settings: Settings) -> dict[str, str]:
    return {"chip": settings.chip.model, "torch_npu": settings.release.version}


def compare(recording: Recording, settings: Settings, progress: Progress = lambda *_: None) -> list[Difference]:
    device_library().ensure_built()  # here, where its progress and its errors are seen
    with tempfile.TemporaryDirectory(prefix="drynpu-record-") as folder:
        journal, simulate = Path(folder, "journal"), _simulation(settings)
        ours = Session(journal, recording.operators(), simulate=simulate, progress=progress).run()
        found = differences.between(recording, ours, Profile.load(settings.chip.family, settings.release.layer))
        return list(_fitted(found, settings, Path(folder, "answer")))


def _fitted(found: list[Difference], settings: Settings, answer: Path) -> Iterator[Difference]:
    if proposed := [(each.row, each.calls, each.is_latent) for each in found if each.calls]:
        task = {"proposed": proposed, "answer": str(answer)}
        with processes.started("fitting", task, _simulation(settings)) as process:
            if process.popen.wait():
                raise DrynpuError(f"the dry run failed on the recording's calls: {process.last_words()}")
    answers = iter(json.loads(answer.read_bytes()) if proposed else ())
    for each in found:
        if not each.calls:
            yield each
        elif kept := next(answers):
            yield replace(each, row=row_from(kept[0]), why_not="" if kept[1] else "the host cannot compute it")


def _cache_name(data: bytes, settings: Settings) -> str:
    digest = hashlib.sha256(data)
    digest.update(repr((settings.chip.family.name, settings.release.version, find_torch().version)).encode())
    for part in _DECIDING_PARTS:
        for path in sorted((_PACKAGE / part).rglob("*.*")):
            digest.update(path.read_bytes() if path.suffix in (".py", ".cpp", ".h", ".tsv", ".json") else b"")
    return f"recording-{digest.hexdigest()[:24]}.json"


def _kept(path: Path) -> Replay | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        content = json.loads(path.read_bytes())
        return Replay(content["simulated"], content["machine"], Layer([row_from(row) for row in content["rows"]]))
    return None


def _writable(name: str) -> Path:
    return (spare_folder() if why_unwritable(cache_folder()) else cache_folder()) / name


def keep(data: bytes, recording: Recording, settings: Settings, found: list[Difference]) -> Replay:
    """Puts the layer in the cache. `found` are the differences of the whole file, whose bytes are `data`."""
    rows = [each.row for each in found if each.row]
    content = {"simulated": recording.simulated, "machine": recording.machine, "rows": rows}
    write_file(_writable(_cache_name(data, settings)), json.dumps(content))
    return Replay(recording.simulated, recording.machine, Layer(rows))


def replay(settings: Settings) -> Replay:
    """Of `settings.recording`."""
    assert settings.recording
    data = file.read_bytes(settings.recording)
    name = _cache_name(data, settings)
    if found := _kept(cache_folder() / name):
        return found
    recording, path = file.parse(data, settings.recording), _writable(name)
    from filelock import FileLock  # slow to import

    with FileLock(path.with_suffix(".lock")):
        if found := _kept(path):
            return found
        say(f"comparing the recording's {len(recording.operators()):,} overloads with drynpu's rules, once")
        return keep(data, recording, settings, compare(recording, settings))


def in_use(settings: Settings) -> RecordingUsed | None:
    """For a launcher, which so also finds a damaged file before the job starts."""
    if not settings.recording:
        return None
    found = replay(settings)
    return RecordingUsed(settings.recording.name, found.simulated, found.machine)
