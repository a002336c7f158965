"""Small folders that stand for the driver's and CANN's. Each is named after its content, and kept in the cache."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import sys
import tempfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from drynpu.cache import cache_folder, spare_folder, why_unwritable
from drynpu.errors import DrynpuError

HOME_VARIABLE = "ASCEND_HOME_PATH"
_PREFIX = "drynpu-simulated-"
_EMPTY_ARCHIVE = "!<arch>\n"


def is_ours(folder: str) -> bool:
    return os.path.basename(folder.rstrip(os.sep)).startswith(_PREFIX)


def provide(kind: str, files: Mapping[str, str | Path]) -> Path:
    """A folder with these texts, and links to these paths. A text that starts with `#!` is a program."""
    name = f"{_PREFIX}{kind}-{hashlib.sha256(ascii(files).encode()).hexdigest()[:12]}"
    folder = cache_folder() / name
    if all(os.path.exists(folder / path) for path in files):
        return folder
    if why_unwritable(folder.parent):
        folder = spare_folder() / name
    try:
        for path, content in files.items():
            _place(folder / path, content)
    except OSError as error:
        raise DrynpuError(f"cannot write {folder}: {error.strerror}. Point DRYNPU_CACHE_DIR elsewhere.") from None
    return folder


def _place(path: Path, content: str | Path) -> None:
    """By a rename, since other launchers may be doing the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        new = Path(scratch, "new")
        if isinstance(content, Path):
            new.symlink_to(content)
        else:
            new.write_bytes(os.fsencode(content))
            new.chmod(0o755 if content.startswith("#!") else 0o644)
        os.replace(new, path)


def commands() -> Path:
    """Holds `npu-smi`, which starts this Python with this drynpu, whatever the caller's path holds."""
    start = "import sys; sys.path.append(sys.argv.pop(1)); from drynpu.machine.smi import main; main()"
    words = [sys.executable, "-I", "-S", "-c", start, str(Path(__file__).resolve().parents[2])]
    return provide("bin", {"npu-smi": f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'})


def toolkit(cann_version: str) -> Path:
    arch = platform.machine()
    # Readers take the first line that has the word "version", and split it at "=".
    info = f"package_name=Ascend-cann-toolkit\nversion={cann_version}\narch={arch}\nos=linux\nsimulated_by=drynpu\n"
    files = {
        f"{arch}-linux/ascend_toolkit_install.info": info,
        "compiler/version.info": f"Version={cann_version}\n",
        "opp/version.info": f"Version={cann_version}\n",
        "runtime/version.info": f"Version={cann_version}\n",
        # Host code such as DeepSpeed's CPUAdam links these and calls neither. An archive cannot be loaded by mistake.
        "lib64/libascendcl.a": _EMPTY_ARCHIVE,
        "lib64/libtorch_npu.a": _EMPTY_ARCHIVE,
    }
    return provide("cann", files)


def export(cann_version: str) -> None:
    """For the processes that start from now on. A toolkit of the user's own is kept."""
    ours, home = commands(), toolkit(cann_version)
    withdraw(os.environ)
    os.environ["PATH"] = os.pathsep.join([str(ours), *os.get_exec_path()])
    os.environ[HOME_VARIABLE] = os.environ.get(HOME_VARIABLE) or str(home)


def withdraw(variables: MutableMapping[str, str]) -> None:
    """Takes out what a dry run put in, so that nothing simulated answers for a card."""
    if "PATH" in variables:
        variables["PATH"] = os.pathsep.join(path for path in variables["PATH"].split(os.pathsep) if not is_ours(path))
    if is_ours(variables.get(HOME_VARIABLE, "")):
        del variables[HOME_VARIABLE]
