"""Every change that a shapes-only run makes to torch's own names, each with its reason."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from drynpu import patching
from drynpu.core.untraced import untraced
from drynpu.guard import stand_ins, watch
from drynpu.import_hooks import when_imported
from drynpu.shapes import compiled, loading, notes, saving
from drynpu.shapes.bridge import is_true


def apply() -> None:
    # These two read memory without an operator.
    for name in ("tolist", "numpy"):
        setattr(Tensor, name, _noting_reads(getattr(Tensor, name)))
    # Printing selects the finite numbers to measure them, on which no shape of the program's depends.
    formatter: Any = torch._tensor_str._Formatter
    formatter.__init__ = notes.silenced()(formatter.__init__)
    patching.patch("torch._inductor.async_compile", patching.INDUCTOR, compiled.build_no_kernels)
    patching.patch("torch._inductor.compile_fx", patching.INDUCTOR, compiled.run_graphs_twice)
    _guard_the_writers()
    _read_only_shapes()


def _noting_reads(read: Any) -> Any:
    @wraps(read)
    def noting(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not is_true(self):
            if not watch.run.lacks_values and watch.is_writing_weights():  # opened while all was still true
                watch.stop_before_saving()
            notes.read()
        return read(self, *args, **kwargs)

    return untraced(noting)


def _guard_the_writers() -> None:
    watch.install()
    torch.save = torch.serialization.save = saving.guarded(torch.save)
    torch.from_file = saving.guarded_mapping(torch.from_file)
    storage: Any = torch.UntypedStorage
    storage.from_file = staticmethod(saving.guarded_mapping(storage.from_file))
    for scripted in (torch._C.ScriptModule, torch._C.ScriptFunction):
        watch.stop_at(["save", "save_to_buffer", "_save_for_mobile"], scripted)
    when_imported("torch.export", lambda module: watch.stop_at(["save"], module))
    when_imported("torch.onnx", lambda module: watch.stop_at(["export"], module))
    when_imported("torch.package.package_exporter", lambda module: watch.stop_at(["__init__"], module.PackageExporter))


def _read_only_shapes() -> None:
    stand_ins.readers.append(loading.open_safetensors)
    torch.load = torch.serialization.load = loading.without_mapping(torch.load)
    torch.serialization._load = loading.skipping_archives(torch.serialization._load)
    storage: Any = torch.UntypedStorage
    storage._set_from_file = loading.skipping_records(storage._set_from_file)
