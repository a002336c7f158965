"""Puts the `torch_npu` overlay and the simulated machine's commands on the path, for this process and its children."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from drynpu.ascend.releases import NEWEST, Release
from drynpu.cache import cache_folder
from drynpu.errors import DrynpuError, say
from drynpu.findings.policy import Policy
from drynpu.guard import environment as guard_environment
from drynpu.machine import folders, usage
from drynpu.native_build import device_library, shapes_library
from drynpu.recording import layer
from drynpu.settings import Settings, is_forced
from drynpu.sizing import Sizing

OVERLAY = Path(__file__).resolve().parent / "overlay"
_DEVICE_FILES = Path("/dev")


def real_cards() -> list[Path]:
    return sorted(_DEVICE_FILES.glob("davinci[0-9]*"))


def vendor_package() -> Path | None:
    """Where the vendor's `torch_npu` is installed, if it is."""
    spec = PathFinder.find_spec("torch_npu", [entry for entry in sys.path if not _is_overlay(entry)])
    return Path(spec.origin).parent if spec and spec.origin else None


def overlay_of(release: Release) -> Path:
    """For an older release, links to the same packages, beside metadata with that version."""
    if release == NEWEST:
        return OVERLAY
    files: dict[str, str | Path] = {}
    for path in sorted(OVERLAY.iterdir()):
        if path.suffix == ".dist-info":
            for file in sorted(path.iterdir()):
                name, text = f"{path.name}/{file.name}", file.read_text(encoding="utf-8")
                files[name.replace(NEWEST.version, release.version)] = text.replace(NEWEST.version, release.version)
        elif path.name != "__pycache__" and not release.lacks(path.name):
            files[path.name] = path
    return folders.provide("torch_npu", files)


def prepare_environment(settings: Settings, force: bool = False, build: bool = True) -> None:
    """Make every Python that starts from here on find the device."""
    force = is_forced(force)
    if (cards := real_cards()) and not force:
        raise DrynpuError(
            f"this machine has an Ascend card ({cards[0]}), and a dry run could pass for a run on it. "
            "Run without drynpu, or give --force (DRYNPU_FORCE=1) to simulate anyway."
        )
    layer.in_use(settings)  # once, before the job's processes all need it
    if build:
        device_library().ensure_built()
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if not any(map(_is_overlay, inherited)) and (vendor := vendor_package()):
        say(f"shadowing the vendor's torch_npu in {vendor}; the device is simulated")
    folders.export(settings.release.cann)
    settings.export()
    os.environ["PYTHONPATH"] = os.pathsep.join(_with_overlay(settings, inherited))
    os.environ["DRYNPU_CACHE_DIR"] = str(cache_folder())
    if force:
        os.environ["DRYNPU_FORCE"] = "1"
    if Sizing.read().shapes_only:
        if build:
            shapes_library().ensure_built()
        guard_environment.export(device_library().ensure_built().parent if build else cache_folder())


def activate(
    *,
    chip: str | None,
    devices: int | str | None,
    memory: int | str | None,
    torch_npu: str | None,
    recording: str | os.PathLike[str] | None,
    force: bool,
    allow: Iterable[str] = (),
    has_launcher: bool = False,
) -> None:
    settings, policy = Settings.read(chip, devices, memory, torch_npu, recording), Policy.read(allow)
    if loaded := sys.modules.get("torch_npu"):
        _check_loaded(getattr(loaded, "__file__", None), settings, policy)
    prepare_environment(settings, force)
    policy.export()
    if not has_launcher:  # whose folder serves, and is removed after a crash too
        usage.open_folder()
    sys.path[:] = _with_overlay(settings, sys.path)
    importlib.invalidate_caches()
    if "torch" in sys.modules:
        importlib.import_module("torch_npu")


def _check_loaded(origin: str | None, settings: Settings, policy: Policy) -> None:
    if not (origin and _is_overlay(Path(origin).parents[1])):
        raise DrynpuError(
            f"another torch_npu is already imported ({origin or 'a mock'}). "
            "Call drynpu.activate() before importing torch, or use `drynpu run`."
        )
    from drynpu import core, enforce

    if policy.allowed != enforce.policy().allowed:
        raise DrynpuError("the device is already running. Choose the rules to allow before torch is imported.")
    if settings.recording != core.settings().recording:
        raise DrynpuError("the device is already running. Choose the recording before torch is imported.")
    if settings != core.settings():
        raise DrynpuError(
            f"the device is already running as {core.settings()}, and cannot become {settings}. "
            "Choose the chip, devices, memory and release before torch is imported."
        )


def _with_overlay(settings: Settings, path: list[str]) -> list[str]:
    return [str(overlay_of(settings.release)), *(entry for entry in path if not _is_overlay(entry))]


def _is_overlay(entry: str | Path) -> bool:
    return os.path.exists(os.path.join(entry, "_drynpu_overlay.py"))
