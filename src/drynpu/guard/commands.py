"""Stands in front of `rm`, `mv` and `cp`, and leaves out a call that would harm a checkpoint."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

from drynpu.ascend.rule import Rule
from drynpu.errors import say
from drynpu.findings import record
from drynpu.guard import checkpoints, copies

NAMES = ("rm", "mv", "cp")
_SKIPPED = Rule(
    "command-skipped", "note", "source", "", "",
    "A shapes-only run changes no checkpoint. Give the job an output folder of its own.",
)  # fmt: skip


def main(own_folder: str, name: str, *arguments: str) -> NoReturn:
    at_risk = [os.path.abspath(path) for path in _at_risk(name, arguments)]
    uncopied = (path for path in at_risk if not copies.set_aside(path))
    if guarded := next(filter(None, map(checkpoints.find_guarded, at_risk)), None) or next(uncopied, None):
        message = f"`{name}` was left out, since {guarded} may be a real checkpoint, or other work"
        record.join_the_run()
        record.add(_SKIPPED, guarded, lambda: message)
        say(message)
        sys.exit(0)
    # Nor those of a launcher around ours, which would come back here.
    prefix = own_folder.rpartition("-")[0]
    search = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.startswith(prefix))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execv(shutil.which(name, path=search) or f"/bin/{name}", [name, *arguments])


def _at_risk(name: str, arguments: tuple[str, ...]) -> Iterator[str]:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = [word for word in arguments[:end] if word.startswith("-")]
    paths = [*(word for word in arguments[:end] if word not in options), *arguments[end + 1 :]]
    # With these the last word is not simply the folder to put the others in, so every word counts.
    unusual = [
        word for word in options if word.startswith(("--t", "--no-t")) or (word[1:2] != "-" and "t" in word.lower())
    ]
    if name != "cp" or unusual:
        yield from paths[: None if name == "rm" or unusual else -1]
        yield from (word.partition("=")[2] for word in unusual if "=" in word)
    if name != "rm" and paths:
        *sources, target = paths
        inside = (os.path.join(target, os.path.basename(source.rstrip(os.sep))) for source in sources)
        yield from inside if os.path.isdir(target) else [target]
