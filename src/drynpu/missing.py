"""Names that the vendor's package has and the overlay lacks fail with a message that says so."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from drynpu import core
from drynpu.ascend.names import is_vendor_module, is_vendor_name, vendor_exports


def _message(name: str) -> str:
    return f"{name} exists in the vendor's torch_npu, but is not implemented in drynpu."


def adopt(module: str) -> None:
    """Gives an overlay module's imports that module for their home, so that a pickle of them opens on a card."""
    for name, value in vars(sys.modules[module]).items():
        is_ours = isinstance(value, type | FunctionType) and value.__module__.startswith("drynpu.")
        if is_ours and value.__qualname__ == name:
            value.__module__ = module


def attribute_hook(module: str, **later: str) -> Callable[[str], Any]:
    """The `__getattr__` of an overlay module. Its submodules are imported on first use, to keep the start quick.

    So are the names in `later`, each given as `module:name`. `__all__` is the vendor's, as far as we have the names.
    """
    adopt(module)

    def find(attribute: str) -> Any:
        if attribute in later:
            return pkgutil.resolve_name(later[attribute])
        if attribute == "__all__" and (exports := vendor_exports(module)):
            return [name for name in exports if hasattr(sys.modules[module], name)]
        folders = vars(sys.modules[module]).get("__path__", [])
        if not attribute.startswith("__") and PathFinder.find_spec(f"{module}.{attribute}", folders):
            return importlib.import_module(f"{module}.{attribute}")
        if not attribute.startswith("__") and is_vendor_name(f"{module}.{attribute}"):
            raise AttributeError(_message(f"{module}.{attribute}"))
        raise AttributeError(f"module {module!r} has no attribute {attribute!r}")

    return find


def fill_package(package: str, modules: dict[str, dict[str, Any]]) -> None:
    """Gives a package its submodules, by dotted path and members, for the part of it that drynpu has."""

    def module_at(name: str) -> ModuleType:
        def lacking(attribute: str) -> NoReturn:
            raise AttributeError(f"{name}.{attribute} is not implemented in drynpu.")

        if name not in sys.modules:
            parent, _, own = name.rpartition(".")
            sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
            setattr(module_at(parent), own, sys.modules[name])
        vars(sys.modules[name]).setdefault("__getattr__", lacking)
        return sys.modules[name]

    for path, members in modules.items():
        vars(module_at(f"{package}.{path}")).update(members)


def alias_package(package: ModuleType, alias: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == package.__name__]:
        sys.modules[alias + name.removeprefix(package.__name__)] = sys.modules[name]


def refusing(name: str, message: str | None = None) -> Callable[..., NoReturn]:
    """A function that has to be importable, and raises when it is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(message or _message(name))

    refuse.__name__ = refuse.__qualname__ = name.rpartition(".")[2]
    return refuse


def needs_hardware(name: str, what: str) -> NoReturn:
    raise NotImplementedError(f"{name} needs {what}, which drynpu does not model.")


def only_on(chip: str, name: str) -> Callable[..., NoReturn]:
    """An operator of another chip. As on the card, it can be imported and fails when it is called."""
    return refusing(
        name, f"{name} runs on {chip}, not on the {core.settings().chip.name}, and is not implemented in drynpu."
    )


class _MissingModules(MetaPathFinder, Loader):
    """Asked last. `from torch_npu import name` ends here too, having dropped the AttributeError's text."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not core.settings().release.lacks(name):
            return ModuleSpec(name, self) if name.startswith("torch_npu.") and is_vendor_name(name) else None
        # A program that only asks `importlib.util.find_spec` has to hear what the release would answer.
        is_importing = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        return ModuleSpec(name, self) if is_importing else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        # Without `name=`, or the import system would take it for its own error and replace the text.
        if (release := core.settings().release).lacks(name):
            raise (ModuleNotFoundError if is_vendor_module(name) or "." not in name else ImportError)(
                release.explain(name)
            )
        raise (ModuleNotFoundError if is_vendor_module(name) else ImportError)(_message(name))


def explain_missing_modules() -> None:
    sys.meta_path.append(_MissingModules())
