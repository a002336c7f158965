"""Sees each change to a file that Python is about to make, and stops the job before one that harms a checkpoint."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

from drynpu.guard import checkpoints, copies, stand_ins, stopping
from drynpu.import_hooks import when_imported

SAVING = "before its first save, since its tensors are hollow"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT


class _Run:
    def __init__(self) -> None:
        self.made: dict[str, int] = {}  # files and folders, each with the number of steps before it
        self.lacks_values = False  # since the first backward, or the first read of a hollow value


run = _Run()
_thread = threading.local()


@cache
def install() -> None:
    sys.addaudithook(_on_event)
    stopping.before_stopping.append(_undo_the_save)
    stand_ins.open_safetensors(shapes_only=True)
    # These write from Rust, or would turn a stop into an error of their own.
    when_imported("safetensors", partial(stop_at, ["serialize", "serialize_file"]))
    when_imported("safetensors.torch", partial(stop_at, ["save", "save_file", "save_model"]))
    when_imported(
        "torch.distributed.checkpoint.state_dict_saver", partial(stop_at, ["save", "async_save", "save_state_dict"])
    )


def stop_at(names: list[str], owner: Any) -> None:
    for name in filter(partial(hasattr, owner), names):
        setattr(owner, name, stop_before_saving)


def stop_before_saving(*_: Any, **__: Any) -> NoReturn:
    stopping.stop(SAVING)


def about_to_write(name: Any, appends: bool = False) -> None:
    path = os.path.realpath(os.fsdecode(name))
    if os.path.exists(path):
        if not os.path.isdir(path):
            _keep(path, "overwriting", is_lost=not appends)
    elif run.lacks_values and checkpoints.is_named_like_weights(path):
        stop_before_saving()
    else:
        run.made[path] = stopping.progress.steps


def is_writing_weights() -> bool:
    return any(map(checkpoints.is_named_like_weights, _open_for_writing()))


def _keep(path: str, harm: str, is_lost: bool = True) -> None:
    if guarded := checkpoints.find_guarded(path, run.made):
        stopping.stop(f"before {harm} {guarded}, which may be a real checkpoint")
    _thread.is_copying = True
    try:
        is_safe = not is_lost or copies.set_aside(path, run.made)
    finally:
        _thread.is_copying = False
    if not is_safe:
        stopping.stop(f"before {harm} {path}, of which no copy could be set aside")


def _entry(name: Any, folder_descriptor: int | None = None) -> str:
    """The path of the name itself, even if that is a link."""
    path = os.fsdecode(name).rstrip(os.sep) or os.sep
    if folder_descriptor is not None and folder_descriptor >= 0:
        path = os.path.join(f"/proc/self/fd/{folder_descriptor}", path)
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


def _on_open(name: Any, mode: str | None, flags: int) -> None:
    if flags & _WRITES and not isinstance(name, int) and not (flags & os.O_EXCL and os.path.lexists(name)):
        about_to_write(name, appends=flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND)


def _on_truncate(name: Any, length: int) -> None:
    if not isinstance(name, int):
        about_to_write(name)


def _on_remove(name: Any, folder_descriptor: int | None = None) -> None:
    _keep(_entry(name, folder_descriptor), "removing")


def _on_rename(source: Any, target: Any, source_folder: int, target_folder: int) -> None:
    source, target = _entry(source, source_folder), _entry(target, target_folder)
    _keep(source, "moving", is_lost=False)
    _keep(target, "replacing")
    if source in run.made:
        if run.lacks_values and checkpoints.is_named_like_weights(target):
            with contextlib.suppress(OSError):
                os.remove(source)
            stop_before_saving()
        run.made[target] = run.made[source]


def _on_mkdir(name: Any, mode: int, folder_descriptor: int) -> None:
    if not os.path.lexists(path := _entry(name, folder_descriptor)):
        run.made[path] = stopping.progress.steps


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.truncate": _on_truncate,
    "os.remove": _on_remove,
    "shutil.rmtree": _on_remove,
    "os.rename": _on_rename,
    "os.mkdir": _on_mkdir,
}


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (handler := _HANDLERS.get(event)) and not getattr(_thread, "is_copying", False):
        handler(*arguments)


def _open_for_writing() -> list[str]:
    """Of the files that the run has made."""
    open_files = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                open_files.add(os.fstat(descriptor)[1:3])
    return [path for path in list(run.made) if os.path.isfile(path) and os.stat(path)[1:3] in open_files]


def _undo_the_save() -> None:
    """A save starts with a folder and small files, and a later run would resume from those."""
    steps, being_written = stopping.progress.steps, _open_for_writing()
    for path in sorted(run.made, reverse=True):  # a folder after what it holds
        folders = [path, os.path.dirname(path), os.path.dirname(os.path.dirname(path))]
        is_in_new_checkpoint = any(folder in run.made and checkpoints.is_numbered_folder(folder) for folder in folders)
        is_recent = 0 < steps == run.made[path] or path in being_written
        with contextlib.suppress(OSError):
            if os.path.isdir(path) and (is_in_new_checkpoint or is_recent):
                os.rmdir(path)
            elif is_in_new_checkpoint or (is_recent and checkpoints.is_named_like_a_part(path)):
                os.remove(path)
