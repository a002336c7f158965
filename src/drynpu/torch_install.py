"""The installed torch, read from its files: importing it takes seconds, and a launcher need not."""

from __future__ import annotations

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from drynpu.errors import DrynpuError

OLDEST_TORCH = "2.7.1"
NEWEST_TORCH = "2.14"


def release(version: str) -> tuple[int, ...]:
    """(2, 13, 0) for "2.13.0+cpu"."""
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(int(part) for part in match[0].split(".")) if match else ()


@dataclass(frozen=True)
class TorchInstall:
    folder: Path
    version: str
    git_hash: str

    @property
    def untested_notice(self) -> str:
        """Empty unless this torch is newer than any that the tests have run on."""
        if release(self.version)[:2] <= release(NEWEST_TORCH):
            return ""
        return f"torch {self.version} is newer than {NEWEST_TORCH}, the newest tested with drynpu; trying it anyway."

    def library(self, name: str) -> Path:
        for suffix in (".so", ".dylib"):
            if (path := self.folder / "lib" / f"lib{name}{suffix}").exists():
                return path
        raise DrynpuError(f"torch in {self.folder} has no lib{name}. Reinstall torch, on Linux or macOS.")

    @property
    def uses_cxx11_abi(self) -> bool:
        return b"__cxx11" in self.library("c10").read_bytes()

    @property
    def include_folders(self) -> list[Path]:
        # conda keeps the headers in the environment's own include folder.
        folders = [self.folder / "include", self.library("c10").resolve().parent.parent / "include"]
        if not any((folder / "c10").is_dir() for folder in folders):
            raise DrynpuError(f"torch in {self.folder} has no C++ headers. Reinstall torch.")
        return list(dict.fromkeys(folders))


def is_torch_installed() -> bool:
    return _torch_folder() is not None


def find_torch() -> TorchInstall:
    """The torch that `import torch` finds. Raises if there is none, or it is too old."""
    cure = f"Run: pip install 'torch>={OLDEST_TORCH}'"
    folder = _torch_folder()
    if folder is None:
        raise DrynpuError(f"torch is not installed for {sys.executable}. {cure}")
    version_file = folder / "version.py"
    source = version_file.read_text(encoding="utf-8") if version_file.exists() else ""
    facts = dict(re.findall(r"""^(__version__|git_version)\b.*?['"](.*?)['"]""", source, re.MULTILINE))
    version = getattr(sys.modules.get("torch"), "__version__", None) or facts.get("__version__")
    version = str(version or getattr(importlib.import_module("torch"), "__version__", "of unknown version"))
    if release(version) < release(OLDEST_TORCH):
        raise DrynpuError(f"torch {version} is too old: drynpu needs {OLDEST_TORCH} or newer. {cure}")
    return TorchInstall(folder, version, facts.get("git_version", ""))


def _torch_folder() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None
