"""The files of `drynpu weights`: safetensors with a true header and no data. Only a shapes-only run may load one."""

from __future__ import annotations

import contextlib
import json
import os
from functools import cache
from typing import Any

from drynpu.errors import BAD_INPUT, say
from drynpu.import_hooks import when_imported

MARK = {"drynpu": "a stand-in that holds no weights, for drynpu run --shapes-only"}
_START = json.dumps({"__metadata__": MARK})[:-2].encode()  # of the header, which follows its length
LENGTH_BYTES = 8


def is_stand_in(path: Any) -> bool:
    with contextlib.suppress(OSError, TypeError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(LENGTH_BYTES + len(_START))[LENGTH_BYTES:] == _START
    return False


def refuse(path: Any) -> None:
    if is_stand_in(path):
        say(
            f"error: {os.fsdecode(path)} is a stand-in from `drynpu weights`, and holds no weights. "
            "Run with --shapes-only, or use the real checkpoint."
        )
        raise SystemExit(BAD_INPUT)  # a loader would catch another error, and try its next way


@cache
def open_safetensors(shapes_only: bool) -> None:
    """From now on their files are read for their shapes alone, or else checked for the mark."""

    def replace(safetensors: Any) -> None:
        own = safetensors.safe_open

        class IsOwn(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, own)

        class safe_open(metaclass=IsOwn):
            def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
                if not shapes_only:
                    refuse(filename)
                elif framework in ("pt", "torch", "pytorch") and readers:
                    return readers[0](own, filename, device)
                return own(filename, framework, device, **options)

        safetensors.safe_open = safe_open

    when_imported("safetensors", replace)


readers: list[Any] = []  # shapes/loading.py adds its own, once torch is there
