"""Writing a user's files."""

import os
import tempfile
from pathlib import Path

from drynpu.errors import DrynpuError


def write_whole(path: Path, data: bytes) -> None:
    """Whole or not at all."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):  # such as /dev/stdout, or the plain error
        path.write_bytes(data)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".drynpu-") as scratch:
        Path(scratch, "new").write_bytes(data)
        os.replace(Path(scratch, "new"), path)


def write_file(path: Path, text: str) -> None:
    """Also makes the folder, and names the file if it fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text.encode())
    except OSError as error:
        raise DrynpuError(f"cannot write {path}: {error.strerror}.") from None
