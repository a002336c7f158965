"""A file that a report goes to: checked before the job, so that neither the report nor the user's data is lost."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path

from drynpu.errors import DrynpuError
from drynpu.files import refuse_overwriting, write_file

_OUR_START = re.compile(rb'"version": 1,\s+"drynpu":|"exit_status":.*"findings":|<title>drynpu report<', re.DOTALL)


class ReportFile:
    def __init__(self, name: str, inputs: Sequence[str]) -> None:
        """`inputs` are names that may be the job's files or folders."""
        self.is_json = name.lower().endswith(".json")
        if not name.lower().endswith((".json", ".html", ".htm")):
            raise DrynpuError(f"cannot tell the format of the report {name!r}. End its name in .json or .html.")
        try:
            self.path = Path(os.path.expanduser(name)).absolute()
            status = self._status()
            if status and stat.S_ISDIR(status.st_mode):
                raise DrynpuError(f"cannot write the report {name!r}: it is a folder.")
            if not status or stat.S_ISREG(status.st_mode):
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self.path))).close()
            self.holds_a_report = self._holds_a_report()
        except OSError as error:
            raise DrynpuError(f"cannot write the report {name!r}: {error.strerror}. Choose another folder.") from None
        # A folder of data can take minutes to list, so only one that holds the file is looked at.
        holders = {os.path.realpath(folder) for path in (self.path, self.path.resolve()) for folder in path.parents}
        folders = [] if self.holds_a_report else [name for name in inputs if os.path.realpath(name) in holders]
        has_content = bool(status and status.st_size)
        refuse_overwriting(self.path, [*filter(os.path.isfile, inputs), "-", *(folders if has_content else ())])
        if status and not self.holds_a_report:
            with contextlib.suppress(OSError):  # so that the next read shows, on a mount that notes only stale times
                os.utime(self.path, ns=(status.st_mtime_ns - 10**9, status.st_mtime_ns))
        self._found = self._signs_of_use()

    def write(self, content: str) -> None:
        # A job need not name its files. One that it has read or written is its own, unless it is a report.
        with contextlib.suppress(OSError):
            if self._signs_of_use() not in (None, self._found) and not self._holds_a_report():
                raise DrynpuError(f"the job used {self.path}, so the report does not replace it. Choose another name.")
        write_file(self.path, content)

    def _status(self) -> os.stat_result | None:
        try:
            return self.path.stat()
        except FileNotFoundError:
            return None

    def _signs_of_use(self) -> tuple[int, int] | None:
        status = self._status()
        return (status.st_atime_ns, status.st_mtime_ns) if status and status.st_size else None

    def _holds_a_report(self) -> bool:
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return bool(_OUR_START.search(file.read(1000)))
