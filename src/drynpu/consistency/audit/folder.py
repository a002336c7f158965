"""The Python files of a folder, as modules."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from drynpu.consistency.audit.facts import MAX_NESTING, Symbol, module_id


class Folder:
    """`root` is the first part of the ids of the folder's modules."""

    def __init__(self, folder: Path, root: str, suffixes: tuple[str, ...] = (".py",)) -> None:
        self.root = root
        self.folder = folder.parent if folder.is_file() else folder
        self.unlisted: dict[str, str] = {}
        self.files = [folder.name] if folder.is_file() else sorted(self._walk(suffixes))
        self.modules: dict[str, str] = {}
        for file in self.files:
            self.modules.setdefault(module_id(root, file), file)  # a.py sorts before a.pyi
        self.packages = {module.rsplit("/", n)[0] for module in self.modules for n in range(1, module.count("/") + 1)}

    def _walk(self, suffixes: tuple[str, ...]) -> Iterator[str]:
        def note(error: OSError) -> None:
            self.unlisted[os.path.relpath(error.filename, self.folder)] = error.strerror or str(error)

        seen = set()
        for parent, folders, files in os.walk(self.folder, onerror=note, followlinks=True):
            real = os.path.realpath(parent)
            if real in seen or "pyvenv.cfg" in files:
                folders.clear()
                continue
            seen.add(real)
            if len(Path(parent).relative_to(self.folder).parts) > MAX_NESTING:
                self.unlisted[os.path.relpath(parent, self.folder)] = f"more than {MAX_NESTING} folders deep"
                folders.clear()
                continue
            ignored = ("__pycache__", "site-packages", "include") if self.root == "torch" else ("site-packages",)
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in ignored)
            prefix = Path(parent).relative_to(self.folder).as_posix() + "/"
            for name in files:
                if name.endswith(suffixes) and not name.startswith("."):
                    file = (prefix + name).removeprefix("./")
                    if file.isprintable():
                        yield file
                    else:
                        self.unlisted[ascii(file)] = "its name is not text"

    def symbols(self, module: str) -> tuple[dict[str, Symbol], list[str]]:
        """A module's definitions, and the modules that it imports everything from. Subclasses know them."""
        return {}, []
