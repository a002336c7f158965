"""The report that people paste into bug reports. It says that there is no card, so that nobody looks for one."""

from __future__ import annotations

import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils import collect_env as torch_env

from drynpu import core
from drynpu.version import __version__


class SystemEnv(NamedTuple):
    torch_version: str | None
    torch_npu_version: str | None
    is_debug_build: str | None
    gcc_version: str | None
    clang_version: str | None
    cmake_version: str | None
    os: str | None
    libc_version: str | None
    python_version: str | None
    python_platform: str | None
    pip_version: str | None
    pip_packages: str | None
    conda_packages: str | None
    caching_allocator_config: str | None
    is_xnnpack_available: str | None
    cpu_info: str | None
    cann_version: str | None


_REPORT = """\
This is drynpu {drynpu}, a dry run on the CPU. There is no Ascend card here, and no CANN.
Simulated: {devices} x {chip}

PyTorch version: {torch_version}
Torch-npu version: {torch_npu_version} (simulated)
Is debug build: {is_debug_build}
OS: {os}
GCC version: {gcc_version}
Clang version: {clang_version}
CMake version: {cmake_version}
Libc version: {libc_version}

Python version: {python_version}
Python platform: {python_platform}
Is XNNPACK available: {is_xnnpack_available}

CPU:
{cpu_info}

CANN:
{cann_version} (simulated)

Versions of relevant libraries:
{libraries}"""


def get_cann_version() -> str:
    return core.profile().facts.cann_version


def get_torch_npu_version() -> str:
    return core.profile().facts.torch_npu_version


def get_torch_npu_install_path() -> str:
    """The folder that holds the `torch_npu` package."""
    return str(Path(__file__).parents[2] / "overlay")


def _require_path(path: str) -> None:
    if not os.path.exists(path):
        raise RuntimeError(f"The path does not exist: {path}")


def check_path_owner_consistent(path: str) -> None:
    warnings.warn("check_path_owner_consistent is deprecated: use check_directory_path_readable.", FutureWarning, 2)
    _require_path(path)


def check_directory_path_readable(path: str) -> None:
    _require_path(path)
    if os.path.islink(path):
        raise RuntimeError(f"Invalid path is a symbolic link: {path}")
    if not os.access(path, os.R_OK):
        raise RuntimeError(f"The path cannot be read: {path}")


def get_env_info() -> SystemEnv:
    run = torch_env.run
    pip_version, pip_packages = torch_env.get_pip_packages(run)
    return SystemEnv(
        torch_version=torch.__version__,
        torch_npu_version=core.profile().facts.torch_npu_version,
        is_debug_build=str(torch.version.debug),
        gcc_version=torch_env.get_gcc_version(run),
        clang_version=torch_env.get_clang_version(run),
        cmake_version=torch_env.get_cmake_version(run),
        os=torch_env.get_os(run),
        libc_version=torch_env.get_libc_version(),
        python_version=f"{' '.join(sys.version.split())} ({sys.maxsize.bit_length() + 1}-bit runtime)",
        python_platform=torch_env.get_python_platform(),
        pip_version=pip_version,
        pip_packages=pip_packages,
        conda_packages=torch_env.get_conda_packages(run),
        caching_allocator_config=os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""),
        is_xnnpack_available=getattr(torch_env, "is_xnnpack_available", lambda: None)(),
        cpu_info=torch_env.get_cpu_info(run),
        cann_version=core.profile().facts.cann_version,
    )


def pretty_str(envinfo: SystemEnv) -> str:
    fields = {name: "Could not collect" if value is None else value for name, value in envinfo._asdict().items()}
    libraries = [
        f"[{installer}] {line}"
        for installer, listed in ((envinfo.pip_version, fields["pip_packages"]), ("conda", fields["conda_packages"]))
        for line in (listed or "No relevant packages").splitlines()
    ]
    machine = {"devices": core.settings().devices, "chip": core.settings().chip.name}
    return _REPORT.format(drynpu=__version__, libraries="\n".join(libraries), **machine, **fields)


def get_pretty_env_info() -> str:
    return pretty_str(get_env_info())


def main() -> None:
    print("Collecting environment information...")
    print(get_pretty_env_info())
