"""Sets aside a copy of each older log or result that a shapes-only run is about to replace or remove.

To stop at these would leave most jobs without an answer, since they start their logs afresh.
"""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Container
from pathlib import Path

from drynpu.ascend.rule import Rule
from drynpu.findings import record
from drynpu.guard import checkpoints

FOLDER_VARIABLE = "DRYNPU_SET_ASIDE_DIR"
MOST_FILES, MOST_BYTES = 1000, 256 * 2**20  # for one change
_SET_ASIDE = Rule(
    "file-set-aside", "note", "source", "", "",
    "What a shapes-only run writes in its place means nothing. Give the job an output folder of its own.",
)  # fmt: skip


def set_aside(path: str, own: Container[str] = ()) -> bool:
    """The older files that `path` is or holds. False if they cannot all be copied."""
    older = (file for file in checkpoints.files_in(path) if file not in own and checkpoints.is_older_work(file))
    if not (files := list(itertools.islice(older, MOST_FILES + 1))):
        return True
    folder = os.environ.get(FOLDER_VARIABLE)
    try:
        if not folder or len(files) > MOST_FILES or sum(map(os.path.getsize, files)) > MOST_BYTES:
            return False
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        for file in files:
            _copy_once(file, Path(folder + file))
    except OSError:
        return False
    record.join_the_run()
    record.add(_SET_ASIDE, path, lambda: f"the job replaced or removed {path}; a copy is in {folder + path}")
    return True


def _copy_once(file: str, copy: Path) -> None:
    """Another rank may be at the same file, and may have emptied it by now: the first whole copy stays."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    partial = copy.with_name(f".{os.getpid()}.partial")
    try:
        shutil.copy2(file, partial)
        if not copy.exists():
            partial.rename(copy)
    finally:
        partial.unlink(missing_ok=True)
