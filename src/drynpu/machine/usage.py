"""What the job's live processes hold on each card, read from the timelines that they map."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from array import array
from pathlib import Path
from typing import NamedTuple

from drynpu.findings import spool

_VARIABLE = "DRYNPU_USAGE_DIR"
_RESERVED_NOW = -1  # a word of Timeline, in the native core


class Holder(NamedTuple):
    card: int
    pid: int
    name: str
    reserved: int


def own_folder() -> Path | None:
    """Where the timelines go when no launcher collects them."""
    return Path(name) if (name := os.environ.get(_VARIABLE)) else None


def open_folder() -> None:
    if own_folder() or spool.find():
        return
    with contextlib.suppress(OSError):  # the program runs all the same, and its cards look idle
        folder = os.environ[_VARIABLE] = os.path.abspath(tempfile.mkdtemp(prefix="drynpu-usage-"))
        atexit.register(_remove, folder, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def holders() -> list[Holder]:
    folder = spool.find() or own_folder()
    found = []
    for path in folder.rglob("*.card*") if folder else ():
        with contextlib.suppress(OSError, ValueError, IndexError):  # it has ended, or is only starting
            pid, card = int(path.name.partition("-")[0]), int(path.suffix.removeprefix(".card"))
            words = array("q", path.read_bytes())
            if any(words) and (name := _name_if_alive(pid)):
                found.append(Holder(card, pid, name, words[_RESERVED_NOW]))
    return sorted(found)


def _name_if_alive(pid: int) -> str | None:
    os.kill(pid, 0)
    try:
        name, _, rest = Path(f"/proc/{pid}/stat").read_bytes().partition(b"(")[2].rpartition(b") ")
    except OSError:  # no /proc
        return "python"
    return None if rest.startswith(b"Z") else name.decode("ascii", "replace").replace("\ufffd", "?").replace("|", "?")
