"""The folder in which a run's processes leave their records, and how they find it.

A launcher inside another's job makes its folder inside the other's, so both report what it finds.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

from drynpu.errors import DrynpuError
from drynpu.findings.report import Stop

VARIABLE = "DRYNPU_FINDINGS_DIR"
MARKER = "intact"  # one zero byte for as long as nothing is lost: changing or deleting it needs no room on the disk
BASELINE = "baseline.pickle"
_STOPS = "stops"
_SETTINGS = "settings.json"
_PREFIX = "drynpu-findings-"
# The folder is also named by an entry of PYTHONPATH that leads nowhere. A process that has the device has that too,
# even if it was given no other variable.
_ON_PATH = f"{os.sep}.recording-in{os.sep}"


def find() -> Path | None:
    entries = [*map(str, sys.path), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    on_path = [
        unquote(entry.partition(_ON_PATH)[2], errors="surrogateescape") for entry in entries if _ON_PATH in entry
    ]
    name = os.environ.get(VARIABLE) or (on_path and on_path[-1])
    return Path(name) if name else None


def create(outer: Path | None) -> Path:
    """For the processes that start from now on."""
    try:
        folder = Path(os.path.abspath(tempfile.mkdtemp(prefix=_PREFIX, dir=outer)))
        (folder / MARKER).write_bytes(b"\0")
        settings = {name: value for name, value in os.environ.items() if name.startswith("DRYNPU_")}
        (folder / _SETTINGS).write_text(json.dumps({**settings, VARIABLE: str(folder)}))
    except OSError as error:
        raise DrynpuError(f"cannot create a folder for the findings ({error}). Set TMPDIR.") from None
    announce(folder)
    return folder


def announce(folder: Path | None) -> None:
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    entries = [entry for entry in inherited if _ON_PATH not in entry]
    os.environ.pop(VARIABLE, None)
    if folder:
        os.environ[VARIABLE] = str(folder)
        entries.append(f"{Path(__file__).parent}{_ON_PATH}{quote(os.fsencode(folder), safe='')}")
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)


def restore_settings(folder: Path) -> None:
    """Gives the run's machine and policy back to a process whose environment was cleared."""
    if "DRYNPU_CHIP" not in os.environ:
        with contextlib.suppress(OSError, ValueError):
            for name, value in json.loads((folder / _SETTINGS).read_text()).items():
                os.environ.setdefault(name, value)


def with_inner(folder: Path) -> list[Path]:
    return [folder, *map(Path, sorted(inner for inner, _, _ in os.walk(folder))[1:])]


def loss(folder: Path) -> str | None:
    try:
        if (folder / MARKER).read_bytes() == b"\0":
            return None
    except OSError:
        return f"{folder} was emptied during the run, or could not be written"
    return f"a process could not write to {folder}"


def note_stop(folder: Path, stop: Stop) -> bool:
    try:
        with open(folder / _STOPS, "a", encoding="ascii") as file:
            file.write(json.dumps(vars(stop)) + "\n")
    except OSError:
        return False
    return True


def stop_in(folder: Path) -> Stop | None:
    """The first, if any process was stopped."""
    try:
        return Stop(**json.loads((folder / _STOPS).read_text().partition("\n")[0]))
    except (OSError, ValueError):
        return None


def note_test(folder: Path, test: str, failed: bool) -> None:
    with contextlib.suppress(OSError), open(folder / f"{os.getpid()}.tests", "a", encoding="ascii") as file:
        file.write(json.dumps({"test": test, "failed": failed}) + "\n")
