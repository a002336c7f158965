"""Tells which files are, or may be, part of a checkpoint. In doubt, a file is."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterator

STARTED_VARIABLE = "DRYNPU_STARTED"  # the run's start, in nanoseconds

_WEIGHTS = re.compile(
    r"\.(pt|pt2|pth|ptl|bin|ckpt|safetensors|distcp|metadata|pkl|pickle|np[yz]|h5|hdf5|gguf|onnx|msgpack|nemo|pdparams)"
    r"([._-].*)?$",
    re.IGNORECASE,
)
# Zip, pickle, safetensors, NumPy, HDF5 and GGUF.
_START_OF_WEIGHTS = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|.{4}\0{4}\{|\x93NUMPY|\x89HDF|GGUF", re.DOTALL)
_NUMBERED_FOLDER = re.compile(r"(tmp-)?(checkpoint|ckpt|(global_)?step|epoch|iter|iteration)[-_=]?\d.*", re.IGNORECASE)
_POINTER = re.compile(r"(latest|last|best|checkpoint|ckpt)(?!.*\.log$).*", re.IGNORECASE)
_COMPANION = re.compile(
    r"(.*_)?config\.json|.*\.index\.json|trainer_state\.json|tokenizer.*|vocab.*|merges\.txt|.*_tokens.*\.json"
    r"|chat_template.*|README\.md"
)
_PLAIN = re.compile(
    r".*\.(log|out|err|txt|csv|tsv|json|jsonl|ya?ml|toml|md|html|xml|png|jpe?g|svg|pdf|py|arrow|pid)(\.\d+)?"
    r"|events\.out\.tfevents\..*|\.gitignore",
    re.IGNORECASE,
)
# Folders of what can be made again.
_CACHE = re.compile(
    r"/(__pycache__|\.pytest_cache|\.triton|torch_extensions|torchinductor_[^/]*|drynpu-findings-[^/]*)/"
    r"|/\w+-[0-9a-f]{16}\.(\w+\.building/|log$)"  # of drynpu's own builds
    r"|^/(proc|sys)/|^/dev/shm/torch_|/cache-[0-9a-f]{16}[^/]*\.arrow$|\.lock$"
)


def is_named_like_weights(path: str) -> bool:
    return bool(_WEIGHTS.search(os.path.basename(path))) and not _is_in_a_cache(path)


def is_numbered_folder(path: str) -> bool:
    return bool(_NUMBERED_FOLDER.fullmatch(os.path.basename(path)))


def is_named_like_a_part(path: str) -> bool:
    name = os.path.basename(path)
    return is_named_like_weights(path) or bool(_POINTER.fullmatch(name) or _COMPANION.fullmatch(name))


def find_guarded(path: str, own: Container[str] = ()) -> str | None:
    """The first guarded file that `path` is, holds or links to. The run has made those in `own`."""
    return next((file for file in files_in(path) if file not in own and _is_guarded(file)), None)


def files_in(path: str) -> Iterator[str]:
    yield path
    for folder, folders, names in os.walk(path):
        yield from (os.path.join(folder, name) for name in [*names, *folders])


def is_older_work(path: str) -> bool:
    """What another of the run's processes has just written is not."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    is_older = status.st_mtime_ns < int(os.environ.get(STARTED_VARIABLE) or 2**63)
    return is_older and stat.S_ISREG(status.st_mode) and status.st_size > 0 and not _is_in_a_cache(path)


def _is_guarded(path: str) -> bool:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return False
    folder, name = os.path.split(path)
    if stat.S_ISDIR(status.st_mode):
        return os.path.islink(path) and bool(_POINTER.fullmatch(name))
    if not stat.S_ISREG(status.st_mode) or _is_in_a_cache(path):
        return False
    if _is_weights(path) or _POINTER.fullmatch(name):
        return True
    if (_COMPANION.fullmatch(name) or is_numbered_folder(folder)) and _holds_weights(folder):
        return True
    return is_older_work(path) and (is_numbered_folder(folder) or not _PLAIN.fullmatch(name))


def _is_weights(path: str) -> bool:
    if is_named_like_weights(path):
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return bool(_START_OF_WEIGHTS.match(file.read(16)))
    return True


def _holds_weights(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return any(map(_WEIGHTS.search, os.listdir(folder)))
    return True


def _is_in_a_cache(path: str) -> bool:
    folders = filter(None, map(os.environ.get, ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR")))
    is_set_aside = any(path.startswith(os.path.join(os.path.realpath(folder), "")) for folder in folders)
    return bool(_CACHE.search(path)) or (is_set_aside and not _WEIGHTS.search(path))
