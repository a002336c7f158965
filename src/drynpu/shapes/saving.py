"""torch's ways to save, which write from C++ and so past `guard/watch.py`."""

from __future__ import annotations

import io
import os
import pickle
from functools import wraps
from typing import Any

import torch

from drynpu.guard import stopping, watch
from drynpu.shapes.bridge import native
from drynpu.sizing import sizing


def guarded(save: Any) -> Any:
    """A job may still store its data before it trains, and pickle a small tensor for another rank."""

    @wraps(save)
    def guarded_save(obj: Any, f: Any, pickle_module: Any = pickle, *args: Any, **kwargs: Any) -> Any:
        is_in_memory = isinstance(f, io.BytesIO)
        # Closing a file of a remote store would upload it, empty, over the real one.
        is_foreign = not (is_in_memory or isinstance(f, str | os.PathLike | io.BufferedWriter | io.FileIO))
        if watch.run.lacks_values and not is_in_memory:
            stopping.stop(watch.SAVING, at_once=is_foreign)
        contents = _contents_of(obj, pickle_module or pickle)
        if "hollow" in contents or ("made up" in contents and (not is_in_memory or watch.is_writing_weights())):
            stopping.stop(watch.SAVING, at_once=is_foreign)
        watch.run.lacks_values |= "made up" in contents
        if isinstance(f, str | os.PathLike):
            watch.about_to_write(f)
        return save(obj, f, pickle_module, *args, **kwargs)

    return guarded_save


def guarded_mapping(from_file: Any) -> Any:
    """What is written to such a tensor goes to its file."""

    def guarded_from_file(filename: Any, shared: bool | None = False, *args: Any, **kwargs: Any) -> Any:
        if shared:
            watch.about_to_write(filename)
        return from_file(filename, bool(shared), *args, **kwargs)

    return guarded_from_file


def _contents_of(obj: Any, pickle_module: Any) -> set[str]:
    contents = set()

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if not torch.is_storage(value):
                return None
            typed: Any = value
            contents.add(_content_of(getattr(typed, "_untyped_storage", typed), getattr(typed, "dtype", torch.uint8)))
            return 0

    with open(os.devnull, "wb") as nowhere:
        Finder(nowhere, protocol=pickle.HIGHEST_PROTOCOL).dump(obj)
    return contents


def _content_of(storage: torch.UntypedStorage, dtype: torch.dtype) -> str:
    # Even in memory that is not torch's own, where writes have been left out.
    if dtype.is_floating_point and storage.nbytes() >= (sizing().hollow_from or 0):
        return "hollow"
    return native.content_of_storage(storage)
