"""What is kept of an exception."""

from __future__ import annotations

import linecache
import os
import traceback
from typing import Any

import torch

_MAX_MESSAGE = 1500
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def message_of(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    # The dry run names its rule at the end.
    return text if len(text) <= _MAX_MESSAGE else f"{text[: _MAX_MESSAGE - 400]} ... {text[-395:]}"


def described(error: BaseException) -> dict[str, Any]:
    """`type` is the nearest built-in class. `deliberate` says that a statement of torch's Python raised it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    file, line = (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else ("", 0)
    is_stated = linecache.getline(file, line).lstrip().startswith(("raise", "assert"))
    return {
        "type": next(cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "builtins"),
        "message": message_of(error),
        "text": str(error)[:200],
        "deliberate": is_stated and file.startswith(TORCH_FOLDER),
        "file": file,
    }


def place_in(error: BaseException, file: str) -> tuple[int, str]:
    """The last line of a file that the exception came through."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    return (lines[-1], linecache.getline(file, lines[-1]).strip()[:200]) if lines else (0, "")


def is_torchs_own(error: BaseException) -> bool:
    """Whether torch raised it, and not a test or its helpers. torch has asserts of its own."""
    file = described(error)["file"]
    return file.startswith(TORCH_FOLDER) and not file.startswith(f"{TORCH_FOLDER}testing")
