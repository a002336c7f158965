"""Writing a user's files."""

import os
import tempfile
from pathlib import Path

from drynpu.errors import DrynpuError


def write_file(path: Path, text: str) -> None:
    """Whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_text(text, encoding="utf-8")
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".drynpu-") as scratch:
            Path(scratch, "new").write_text(text, encoding="utf-8")
            os.replace(Path(scratch, "new"), path)
    except OSError as error:
        raise DrynpuError(f"cannot write {path}: {error.strerror}.") from None
