"""The facts of a folder of Python files, kept in SQLite so that only changed files are read again."""

from __future__ import annotations

import hashlib
import marshal
import os
import sqlite3
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from drynpu.cache import cache_folder, why_unwritable
from drynpu.consistency.audit.facts import SUITE, Symbol, Use, module_id
from drynpu.consistency.audit.folder import Folder
from drynpu.consistency.audit.reading import Scanned, scan_here, scan_in_children
from drynpu.errors import DrynpuError

_PARALLEL_FROM = 2 * 2**20  # bytes of torch's source; below it, starting processes costs more than it saves
_SCHEMA = """
create table if not exists files (file text primary key, stamp text, problem text, tests int, symbols blob);
create table if not exists uses (name text, file text, uses blob);
create index if not exists uses_by_name on uses (name);
create index if not exists uses_by_file on uses (file);
"""

Progress = Callable[[int, int], None]  # files done, and in all


@cache
def _scanner_version() -> bytes:
    modules = "facts", "values", "expressions", "scan", "reading", "index"
    return b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in modules)


def _connect(folder: Path, root: str) -> sqlite3.Connection:
    parts = os.fsencode(folder) + (root + sys.version).encode(), _scanner_version()
    key, version = (hashlib.sha256(part).hexdigest()[:16] for part in parts)
    place = cache_folder() / "audit" / f"{key}-{version}.sqlite"
    if not why_unwritable(place.parent):
        for outdated in set(place.parent.glob(f"{key}-{'[0-9a-f]' * 16}.sqlite")) - {place}:
            outdated.unlink(missing_ok=True)
        for _ in range(2):
            try:
                database = sqlite3.connect(place, timeout=300)
                database.executescript(f"pragma synchronous = off; {_SCHEMA}")
                if database.execute("pragma quick_check(1)").fetchone() == ("ok",):
                    return database
            except sqlite3.DatabaseError:
                pass
            place.unlink(missing_ok=True)  # damaged
    database = sqlite3.connect(":memory:")
    database.executescript(_SCHEMA)
    return database


class Index(Folder):
    """Files are scanned when first needed."""

    def __init__(self, folder: Path, root: str, suffixes: tuple[str, ...] = (".py",)) -> None:
        super().__init__(folder, root, suffixes)
        self._database = _connect(folder.resolve(), root)
        self._stamps = dict(self._database.execute("select file, stamp from files"))
        self._fresh: set[str] = set()
        self._symbols: dict[str, tuple[dict[str, Symbol], list[str]]] = {}

    def _stamp(self, file: str) -> tuple[str, int]:
        try:
            status = os.stat(os.path.join(self.folder, file))
        except OSError:
            return "", 0
        return f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}", status.st_size

    def update(self, files: list[str], progress: Progress | None = None) -> int:
        """Scans those of the files that have changed, and says how many they were."""
        stamps = {file: self._stamp(file) for file in files if file not in self._fresh}
        stale = [file for file, (stamp, _) in stamps.items() if self._stamps.get(file) != stamp]
        self._fresh.update(stamps)
        if not stale:
            return 0
        jobs = [(os.path.join(self.folder, file), self.root, file) for file in stale]
        size = sum(stamps[file][1] for file in stale)
        scanned = scan_in_children(jobs, size) if self.root == SUITE or size > _PARALLEL_FROM else map(scan_here, jobs)
        try:
            with self._database:
                for done, (file, result) in enumerate(zip(stale, scanned, strict=True), 1):
                    self._store(file, stamps[file][0] if result.is_final else "again", result)
                    if progress:
                        progress(done, len(stale))
        except sqlite3.Error as error:
            raise DrynpuError(f"cannot write the index in {cache_folder()}: {error}. Set DRYNPU_CACHE_DIR.") from None
        return len(stale)

    def _store(self, file: str, stamp: str, result: Scanned) -> None:
        self._database.execute("delete from uses where file = ?", (file,))
        self._database.execute("replace into files values (?, ?, ?, ?, ?)", (file, stamp, *result[:3]))
        self._database.executemany("insert into uses values (?, ?, ?)", [(n, file, uses) for n, uses in result.uses])

    def count_tests(self) -> int:
        rows = self._database.execute("select file, tests from files")
        return sum(tests for file, tests in rows if file in self._fresh)

    def problems(self) -> dict[str, str]:
        """The files that were skipped, and why."""
        rows = self._database.execute("select file, problem from files where problem != '' order by file")
        return {**self.unlisted, **{file: problem for file, problem in rows if file in self._fresh}}

    def symbols(self, module: str) -> tuple[dict[str, Symbol], list[str]]:
        if module not in self._symbols:
            self._symbols[module] = {}, []
            if file := self.modules.get(module):
                self.update([file])
                [blob] = self._database.execute("select symbols from files where file = ?", (file,)).fetchone()
                symbols, stars = marshal.loads(blob)
                self._symbols[module] = {name: Symbol(*fields) for name, fields in symbols.items()}, stars
        return self._symbols[module]

    def names(self) -> list[str]:
        return [name for [name] in self._database.execute("select distinct name from uses")]

    def defines_member(self, name: str) -> bool:
        """Whether some class in the folder has a method or attribute of this name."""
        rows = self._database.execute("select file from files where instr(symbols, ?)", (f".{name}".encode(),))
        modules = [module_id(self.root, file) for [file] in rows.fetchall() if file in self._fresh]
        return any(key.endswith(f".{name}") for module in modules for key in self.symbols(module)[0])

    def uses(self, name: str, files: list[str] | None = None) -> list[tuple[str, Use]]:
        """The uses of a name in some files, or else in all that were updated."""
        self.update(files or [])
        wanted = self._fresh if files is None else set(files)
        rows = self._database.execute("select file, uses from uses where name = ? order by file", (name,))
        return [(file, Use(*use)) for file, blob in rows if file in wanted for use in marshal.loads(blob)]
