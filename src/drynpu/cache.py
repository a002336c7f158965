"""Where drynpu keeps what it can rebuild."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path

from drynpu.errors import DrynpuError


def cache_folder() -> Path:
    if chosen := os.environ.get("DRYNPU_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    # Imported late: launchers set the variable, so their children need nothing but torch.
    import platformdirs

    return platformdirs.user_cache_path("drynpu")


def why_unwritable(folder: Path) -> str | None:
    """Creates the folder and tries it; permission bits do not tell about root or a read-only mount."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def spare_folder() -> Path:
    """A private folder for when the cache cannot be written."""
    folder = Path(tempfile.gettempdir()) / f"drynpu-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise DrynpuError(f"cannot create {folder} ({error.strerror}). Set DRYNPU_CACHE_DIR.") from None
    # Code is loaded from here, so nobody else may be able to write to it.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise DrynpuError(f"{folder} is not a private folder. Set DRYNPU_CACHE_DIR to one that you can write.")
    return folder
