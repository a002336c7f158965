"""Takes out of the overlay what an older release of torch_npu lacks: modules, names, members and parameters."""

from __future__ import annotations

import dis
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib.abc import PathEntryFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from pkgutil import ModuleInfo, get_importer, iter_importer_modules  # type: ignore[attr-defined]
from types import ModuleType
from typing import Any

import torch

from drynpu import core
from drynpu.ascend.releases import NEWEST, Release
from drynpu.determinism import levels
from drynpu.errors import say
from drynpu.import_hooks import when_imported

_OVERLAY = Path(__file__).resolve().parents[1] / "overlay"
_NOTICED = "DRYNPU_NOTICED_RELEASE"


def apply() -> None:
    if (release := core.settings().release) == NEWEST:
        return
    _notice(release)
    if release.lacks("level 3"):
        levels.why_no_level_3 = release.explain("level 3")
    by_module: dict[str, list[str]] = {}
    for key in release.lacking("torch_npu.", "torchair.", "npugraph_ex."):
        module = key.partition("(")[0].rpartition(".")[0]
        while not _is_in_the_overlay(module):
            module = module.rpartition(".")[0]
        by_module.setdefault(module, []).append(key)
    for module, keys in sorted(by_module.items(), reverse=True):  # a module's own names before the module
        when_imported(module, partial(_take_out, release, module, keys))


def _notice(release: Release) -> None:
    notes = []
    if torch.__version__.partition("+")[0] != release.torch:
        notes.append(f"torch_npu {release.version} pins torch {release.torch}; this run has torch {torch.__version__}.")
    for key in release.lacking("$"):
        if os.environ.get(key[1:]):
            notes.append(f"{key[1:]} has no effect: {release.explain(key, 'that variable')}")
    if os.environ.get(_NOTICED, "") != "\n".join(notes):
        os.environ[_NOTICED] = "\n".join(notes)  # so that child processes do not repeat them
        for note in notes:
            say(note)


def _is_in_the_overlay(module: str) -> bool:
    path = _OVERLAY.joinpath(*module.split("."))
    return path.is_dir() or path.with_suffix(".py").exists()


def _take_out(release: Release, name: str, keys: list[str], module: ModuleType) -> None:
    for key in keys:
        path, _, parameter = key.removeprefix(f"{name}.").removesuffix(")").partition("(")
        *owners, last = path.split(".")
        owner: Any = module
        for step in owners:
            owner = getattr(owner, step, None)
        if parameter:
            if owner is not None and hasattr(owner, last):
                setattr(owner, last, _with_fewer_parameters(getattr(owner, last), key.partition("(")[0], release))
        elif isinstance(owner, ModuleType):
            _hide(owner, last, partial(release.explain, key))
        elif isinstance(owner, type) and hasattr(owner, last):
            setattr(owner, last, _Absent(inspect.getattr_static(owner, last), partial(release.explain, key)))
    for folder in vars(module).get("__path__", ()):
        sys.path_importer_cache[folder] = _Without(get_importer(folder), release)


def _hide(module: ModuleType, name: str, why: Callable[[], str]) -> None:
    members, full_name = vars(module), f"{module.__name__}.{name}"
    members.pop(name, None)
    if "__all__" in members:
        members["__all__"] = [other for other in members["__all__"] if other != name]
    for loaded in [loaded for loaded in sys.modules if f"{loaded}.".startswith(f"{full_name}.")]:
        del sys.modules[loaded]
    if not isinstance(members.get("__getattr__"), _Hiding):
        members["__getattr__"] = _Hiding(module.__name__, members.get("__getattr__"))
    members["__getattr__"].reasons[name] = why


class _Hiding:
    """A module's `__getattr__`, in front of the one that it had."""

    def __init__(self, module: str, earlier: Callable[[str], Any] | None) -> None:
        self.module, self.earlier = module, earlier
        self.reasons: dict[str, Callable[[], str]] = {}

    def __call__(self, name: str) -> Any:
        if name in self.reasons:
            caller = sys._getframe(1)
            # `from module import name` would drop an AttributeError's text.
            is_import = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
            raise (ImportError if is_import else AttributeError)(self.reasons[name]())
        if not self.earlier:
            raise AttributeError(f"module {self.module!r} has no attribute {name!r}")
        return self.earlier(name)


class _Absent:
    def __init__(self, member: Any, why: Callable[[], str]) -> None:
        self.member, self.why = member, why

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not _is_called_by_drynpu():
            raise AttributeError(self.why())
        return self.member.__get__(instance, owner)


def _is_called_by_drynpu() -> bool:
    """Our own code is written for the newest release, whichever is simulated."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("drynpu.")


class _Without(PathEntryFinder):
    """A folder of the overlay, less the modules that the release lacks."""

    def __init__(self, finder: Any, release: Release) -> None:
        self.finder, self.release = finder, release

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return None if self.release.lacks(name) else self.finder.find_spec(name, target)

    def iter_modules(self, prefix: str = "") -> list[ModuleInfo]:
        package = ".".join(Path(self.finder.path).resolve().relative_to(_OVERLAY).parts)
        found = iter_importer_modules(self.finder, prefix)
        return [each for each in found if not self.release.lacks(f"{package}.{each[0].removeprefix(prefix)}")]


def _with_fewer_parameters(function: Any, name: str, release: Release) -> Any:
    signature = inspect.signature(function)
    lacking = [parameter for parameter in signature.parameters if release.lacks(f"{name}({parameter})")]
    if not lacking:  # any more
        return function
    by_position = [each.name for each in signature.parameters.values() if each.kind == each.POSITIONAL_OR_KEYWORD]

    @wraps(function)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        given = [parameter for parameter in lacking if parameter in kwargs or parameter in by_position[: len(args)]]
        if given and not _is_called_by_drynpu():
            why = release.explain(f"{name}({given[0]})", "that argument")
            raise TypeError(
                f"{name.removesuffix('.__init__')}() got an unexpected keyword argument {given[0]!r}: {why}"
            )
        return function(*args, **kwargs)

    others = [each for each in signature.parameters.values() if each.name not in lacking]
    refusing.__signature__ = signature.replace(parameters=others)  # type: ignore[attr-defined]
    return refusing
