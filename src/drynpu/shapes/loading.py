"""Reads a checkpoint's small and integer tensors, and only the shapes of the others."""

from __future__ import annotations

import json
import os
import sys
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from drynpu.guard import stand_ins
from drynpu.shapes.bridge import made_up
from drynpu.sizing import sizing

_MOST_HEADER_BYTES = 100_000_000  # the format's limit


def _is_left_out(dtype: torch.dtype, size: int) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and size >= (sizing().hollow_from or 0)


def _hollow(dtype: torch.dtype, size: int) -> Tensor:
    return made_up(torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu"))


def open_safetensors(own_open: Any, path: Any, device: Any) -> Any:
    try:
        return _Safetensors(path, device)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # the library has the words for it
        return own_open(path, "pt", device)


class _Safetensors:
    """What `safe_open` gives. That one maps the file as writable, which Linux refuses beyond the host's memory."""

    def __init__(self, path: Any, device: Any) -> None:
        self._path = os.path.abspath(path)
        self._device = f"npu:{device}" if isinstance(device, int) else device
        self._is_stand_in = stand_ins.is_stand_in(path)
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(stand_ins.LENGTH_BYTES), "little")
            self._entries: dict[str, Any] = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
            self._start = file.tell()
        self._metadata = self._entries.pop("__metadata__", None)
        ends = [entry["data_offsets"][1] for entry in self._entries.values()]
        if self._start + max(ends, default=0) != os.path.getsize(path):
            raise ValueError("the file is cut short")

    def __enter__(self) -> _Safetensors:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._entries)

    def offset_keys(self) -> list[str]:
        return sorted(self._entries, key=lambda name: self._entries[name]["data_offsets"])

    def metadata(self) -> Any:
        return self._metadata

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        if name not in self._entries:
            raise sys.modules["safetensors"].SafetensorError(f"File does not contain tensor {name}")
        return _Slice(self, self._entries[name])

    def read(self, entry: dict[str, Any], index: Any) -> Tensor:
        dtype = __import__("safetensors.torch").torch._getdtype(entry["dtype"])
        begin, end = entry["data_offsets"]
        if _is_left_out(dtype, end - begin) or begin == end or (self._is_stand_in and dtype.is_floating_point):
            whole = _hollow(dtype, end - begin)
        else:
            with open(self._path, "rb") as file:
                file.seek(self._start + begin)
                whole = torch.frombuffer(bytearray(file.read(end - begin)), dtype=dtype).clone()
        part = whole.view(entry["shape"])[index]
        return part.to(self._device, copy=part.numel() < whole.numel(), memory_format=torch.contiguous_format)


class _Slice:
    def __init__(self, file: _Safetensors, entry: dict[str, Any]) -> None:
        self._file, self._entry = file, entry

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.read(self._entry, index)


class _Archive:
    """The reader of a file of torch.save."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Tensor:
        dtype = sys._getframe(1).f_locals.get("dtype", torch.uint8)  # torch asks for bytes, and only it knows of what
        if _is_left_out(dtype, size):
            return _hollow(dtype, size)
        return self._reader.get_storage_from_record(name, size, kind)  # type: ignore[no-any-return]


def skipping_archives(load_archive: Any) -> Any:
    @wraps(load_archive)
    def load(reader: Any, *args: Any, **kwargs: Any) -> Any:
        return load_archive(_Archive(reader), *args, **kwargs)

    return load


def without_mapping(load: Any) -> Any:
    @wraps(load)
    def load_unmapped(*args: Any, **kwargs: Any) -> Any:
        return load(*args, **{**kwargs, "mmap": False})

    return load_unmapped


def skipping_records(set_from_file: Any) -> Any:
    """For the format from before torch 1.6, in which each storage follows its length."""

    def set_or_skip(storage: Any, file: Any, offset: int | None, is_real_file: bool, *args: Any) -> Any:
        typed = sys._getframe(1).f_locals.get("typed_storage")
        if typed is None or not _is_left_out(typed.dtype, size := storage.nbytes()):
            return set_from_file(storage, file, offset, is_real_file, *args)
        file.seek((file.tell() if offset is None else offset) + 8 + size)
        return storage

    return set_or_skip
