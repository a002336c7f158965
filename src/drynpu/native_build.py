"""Compiles C++ against the installed torch on first use, and caches the library.

A library is renamed into place under a name that holds its own checksum, so a half-written or damaged
file is never loaded. The lock only saves work: it is the operating system's, and dies with its holder.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from drynpu.cache import cache_folder, spare_folder, why_unwritable
from drynpu.errors import DrynpuError, say
from drynpu.torch_install import NEWEST_TORCH, TorchInstall, find_torch

_FLAGS: tuple[str, ...] = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread", "-w")
if sys.platform == "darwin":  # whose linker otherwise wants Python's symbols before the interpreter supplies them
    _FLAGS += ("-undefined", "dynamic_lookup")
else:
    _FLAGS += ("-fno-plt",)  # an operator makes dozens of small calls into torch
_UNIT, _OUTPUT = "all.cpp", "library.so"
_BUILD_LIMIT_SECONDS = 900
_COMPILER_CURE = (
    "Install one that supports C++20 (apt install g++, dnf install gcc-c++, xcode-select --install), or name it in CXX."
)


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        with contextlib.suppress(ValueError):
            command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
            if shutil.which(command[0]):
                return command
        raise DrynpuError(f"no C++ compiler: CXX is {chosen!r}, which was not found. {_COMPILER_CURE}")
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [path]
    raise DrynpuError(f"no C++ compiler was found, and the first use needs one. {_COMPILER_CURE}")


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@dataclass
class NativeLibrary:
    """All the C++ in a folder, compiled as one unit so that torch's headers are parsed once."""

    name: str
    sources: Path
    flags: tuple[str, ...] = ()
    apart: str = ""  # a subfolder that is a library of its own

    def load(self) -> ctypes.CDLL:
        path = self.ensure_built()
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DrynpuError(
                f"cannot load the {self.name} library: {error}. Delete {path} to have it rebuilt, with CXX set to a "
                "compiler that matches torch's; on a noexec mount, point DRYNPU_CACHE_DIR elsewhere."
            ) from None

    def ensure_built(self) -> Path:
        folder = cache_folder()
        if found := self.find_in(folder):
            return found
        if reason := why_unwritable(folder):
            unwritable, folder = folder, spare_folder()
            if found := self.find_in(folder):
                return found
            say(f"cannot write the cache {unwritable} ({reason}); using {folder}. DRYNPU_CACHE_DIR moves it.")
        compiler = find_compiler()
        try:
            with self._turn_to_build(folder):
                return self.find_in(folder) or self._build(compiler, folder)
        except OSError as error:
            raise DrynpuError(f"cannot build in {folder}: {error}. Point DRYNPU_CACHE_DIR elsewhere.") from None

    def find_in(self, folder: Path) -> Path | None:
        """The intact library for this torch and source, if the folder has it."""
        stem = self._stem
        with contextlib.suppress(OSError):
            for path in folder.glob(f"{stem}-*.so"):
                with contextlib.suppress(OSError):
                    if path.is_file() and path.stem == f"{stem}-{_checksum(path.read_bytes())}":
                        return path
        return None

    @cached_property
    def _torch(self) -> TorchInstall:
        return find_torch()

    @cached_property
    def _all_flags(self) -> list[str]:
        return [*_FLAGS, *self.flags, f"-D_GLIBCXX_USE_CXX11_ABI={int(self._torch.uses_cxx11_abi)}"]

    @cached_property
    def _stem(self) -> str:
        torch = self._torch
        # The size tells apart builds of one commit, such as pip's and conda's.
        facts = [torch.version, torch.git_hash, torch.library("torch_cpu").stat().st_size, self._all_flags]
        facts += [sys.platform, platform.machine(), platform.libc_ver()]
        facts += [(path.name, path.read_bytes()) for path in self._files(".cpp", ".h")]
        return f"{self.name}-{_checksum(repr(facts).encode())}"

    def _files(self, *suffixes: str) -> list[Path]:
        return sorted(
            path for path in self.sources.rglob("*") if path.suffix in suffixes and path.parent.name != self.apart
        )

    @contextlib.contextmanager
    def _turn_to_build(self, folder: Path) -> Iterator[None]:
        import filelock  # slow to import, and a warm start does not need it

        lock = filelock.FileLock(folder / f"{self._stem}.lock")
        # A broken lock file means building without the lock, which is safe.
        with contextlib.suppress(OSError):
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                say(f"waiting for another process that is building the {self.name} library")
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _build(self, compiler: list[str], folder: Path) -> Path:
        say(f"building the {self.name} library for torch {self._torch.version}; this happens once")
        _remove_abandoned_builds(folder)
        with tempfile.TemporaryDirectory(".building", f"{self._stem}.", folder, ignore_cleanup_errors=True) as scratch:
            unit, output = Path(scratch, _UNIT), Path(scratch, _OUTPUT)
            unit.write_text("".join(f'#include "{path.relative_to(self.sources)}"\n' for path in self._files(".cpp")))
            command = [*compiler, *self._all_flags, f"-I{self.sources}", str(unit), "-o", str(output)]
            command += [f"-isystem{path}" for path in self._torch.include_folders]
            command += [str(self._torch.library(name)) for name in ("c10", "torch_cpu", "torch_python")]
            self._compile(command, output, log=folder / f"{self._stem}.log")
            target = folder / f"{self._stem}-{_checksum(output.read_bytes())}.so"
            if target.is_dir():
                target.rmdir()
            return output.replace(target)

    def _compile(self, command: list[str], output: Path, log: Path) -> None:
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_BUILD_LIMIT_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = getattr(error, "strerror", None) or f"no result in {_BUILD_LIMIT_SECONDS} s"
            raise DrynpuError(f"the C++ compiler {command[0]} did not run ({cause}). {_COMPILER_CURE}") from None
        if done.returncode or not output.exists():
            text = (done.stderr + done.stdout).decode(errors="replace")
            log.write_text(f"{shlex.join(command)}\n{text}", encoding="utf-8", errors="replace")
            cause = next((line for line in text.splitlines() if "error" in line), f"exit status {done.returncode}")
            cure = f"Install torch {NEWEST_TORCH} or older." if self._torch.untested_notice else _COMPILER_CURE
            raise DrynpuError(
                f"the C++ compiler {command[0]} could not build the {self.name} library: {cause[:300]}\n"
                f"{cure} Its full output is in {log}"
            )


def _remove_abandoned_builds(folder: Path) -> None:
    """The cache may be any folder of the user's, so only what a build writes is deleted, by name."""
    for path in folder.glob(f"*-{'[0-9a-f]' * 16}.*.building"):
        with contextlib.suppress(OSError):
            if not path.is_symlink() and time.time() - path.stat().st_mtime > _BUILD_LIMIT_SECONDS:
                for name in (_UNIT, _OUTPUT):
                    (path / name).unlink(missing_ok=True)
                path.rmdir()


def device_library() -> NativeLibrary:
    return NativeLibrary("device", Path(__file__).parent / "core" / "native", apart="c10d")


def shapes_library() -> NativeLibrary:
    # torch offers no public way to a kernel that another has replaced.
    return NativeLibrary("shapes", Path(__file__).parent / "shapes" / "native", flags=("-fno-access-control",))
