"""Writing a user's files."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from drynpu.errors import DrynpuError


def write_whole(path: Path, data: bytes) -> None:
    """Whole or not at all. A file that is rewritten keeps its permissions."""
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    # A device, a pipe or our own output cannot be replaced. With no folder, this gives the plain error.
    if not path.parent.is_dir() or (old and (not stat.S_ISREG(old.st_mode) or _is_among(old, [1, 2]))):
        with path.open("ab") as stream:
            stream.write(data)
        return
    path = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".drynpu-") as scratch:
        new = Path(scratch, "new")
        new.write_bytes(data)
        if old:
            for owner in (-1, old.st_uid):  # anyone may keep the group, and root the owner too
                with contextlib.suppress(OSError):
                    os.chown(new, owner, old.st_gid)
            with contextlib.suppress(OSError):  # some file systems have no permissions
                shutil.copystat(path, new)
                os.utime(new)
        os.replace(new, path)


def write_file(path: Path, text: str) -> None:
    """Also makes the folder, and names the file if it fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text.encode(errors="backslashreplace"))  # as in a file name that is not UTF-8
    except OSError as error:
        raise DrynpuError(f"cannot write {path}: {error.strerror}.") from None


def refuse_overwriting(output: Path, inputs: Iterable[str | Path], suffixes: Collection[str] = ()) -> None:
    """Raises if `output` is one of `inputs`, or a file in one that is a folder, by whatever name or link.

    `-` is stdin. Given `suffixes`, only a folder's files that end in one count, so a report can be kept among them.
    """
    try:
        target = os.stat(os.path.realpath(output))
    except (OSError, ValueError):  # there is nothing to lose
        return
    if not stat.S_ISREG(target.st_mode):
        return
    for given in inputs:
        if _is_among(target, [0] if str(given) == "-" else _files_of(given, tuple(suffixes))):
            raise DrynpuError(
                f"writing {output} would overwrite an input of this command ({given}). Choose another name."
            )


def _files_of(given: str | Path, suffixes: tuple[str, ...]) -> Iterator[str | Path]:
    yield given
    seen = set()
    for folder, folders, names in os.walk(given, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        yield from (os.path.join(folder, name) for name in names if name.lower().endswith(suffixes or ""))


def _is_among(target: os.stat_result, files: Iterable[str | Path | int]) -> bool:
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            if os.path.samestat(target, os.stat(file)):
                return True
    return False
