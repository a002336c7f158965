"""Every change that the device makes to torch's own names, each with its reason."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from multiprocessing import reduction
from types import ModuleType
from typing import Any

import torch

from drynpu import core
from drynpu.core.kernel_scope import one_kernel
from drynpu.graphs.graph import AcceleratorGraph
from drynpu.npu import checkpoints, dlpack, flex_attention, legacy, modules, reductions
from drynpu.ops.formats import cast_weight
from drynpu.patching import COMPILE, SCOPE_IN_TRAINING, patch
from drynpu.rules.differences import noting_indices
from drynpu.state import devices, ipc, streams

UNSUPPORTED_DTYPES = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]


def apply(npu_module: ModuleType) -> None:
    # torch's own route to the name "npu", torch.npu, and the .npu() and .is_npu members.
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True, unsupported_dtype=UNSUPPORTED_DTYPES)
    # Libraries read it to learn that they are on Ascend.
    torch.version.cann = core.profile().facts.cann_version  # type: ignore[attr-defined]
    # Old checkpoints name this function, and have to load with weights_only.
    torch.serialization.add_safe_globals([checkpoints._rebuild_npu_tensor])
    # The vendor's addition to every module, and its replacements.
    torch.nn.Module.cast_weight = cast_weight  # type: ignore[attr-defined]
    torch.nn.Module.npu = modules.npu  # type: ignore[attr-defined]
    torch.nn.Module.to = modules.moving_as_the_vendor(torch.nn.Module.to)  # type: ignore[method-assign, assignment]
    # torch's own needs a capture that is written in C++.
    if hasattr(torch.accelerator, "Graph"):
        torch.accelerator.Graph = torch.accelerator.graphs.Graph = AcceleratorGraph  # type: ignore[misc,assignment]
    patch("torch", "moving a lazy module to the npu", _let_lazy_modules_move)
    # So that torch.is_storage and storage.type() know the legacy classes.
    patch("torch", "typed npu storage", lambda _: torch._storage_classes.update(legacy.STORAGE_TYPES.values()))
    patch("torch", "loading release 0.1.0's classes with weights_only", _allow_old_names_with_the_new)
    patch("torch", "keeping a format in a checkpoint", _describe_storages_in_checkpoints)
    patch("torch", SCOPE_IN_TRAINING, _run_backward_on_the_calling_thread)
    patch("torch.utils.deterministic", "fill_uninitialized_memory on the npu", _fill_new_memory_when_asked)
    patch("torch.serialization", "refusing the legacy format", _refuse_the_legacy_format)
    patch("torch.utils.data.dataloader", "refusing the npu to a DataLoader's workers", _start_the_device_before_workers)
    patch("torch.nn.functional", "the note on pooling's indices", _note_pooling_indices)
    patch("torch._higher_order_ops.flex_attention", "flex_attention under autocast", flex_attention.register_autocast)
    patch("torch", COMPILE, _lay_out_fake_results)
    patch("torch", COMPILE, _keep_rules_out_of_fake_kernels)
    patch("torch", "printing an npu tensor past the rules", _keep_rules_out_of_printing)
    patch("torch", "sending an npu tensor to another process", lambda _: share_between_processes())
    patch("torch", dlpack.FEATURE, _exchange_through_dlpack)


def _let_lazy_modules_move(_: Any) -> None:
    """Before their first call."""
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]


def share_between_processes() -> None:
    """torch's pickling for multiprocessing knows the CPU and CUDA only. The vendor replaces the same names."""
    for storage_class in (torch.UntypedStorage, torch.TypedStorage):
        storage_class._share_npu_ = ipc._share_npu_  # type: ignore[union-attr]
        storage_class._new_shared_npu = staticmethod(ipc._new_shared_npu)  # type: ignore[union-attr]
        storage_class._release_ipc_counter_npu = staticmethod(ipc._release_ipc_counter_npu)  # type: ignore[union-attr]
    torch.multiprocessing.reductions.reduce_tensor = reductions._npu_reduce_tensor
    torch.multiprocessing.reductions.reduce_storage = reductions._npu_reduce_storage
    torch.multiprocessing.reductions.init_reductions()
    reduction.register(streams.Event, reductions._npu_reduce_event)


def _exchange_through_dlpack(_: Any) -> None:
    """torch cannot name a renamed backend to DLPack, and we have to know whose address a capsule holds."""
    torch.Tensor.__dlpack_device__ = dlpack.naming_the_device(torch.Tensor.__dlpack_device__)  # type: ignore[method-assign,assignment]
    torch._C._from_dlpack = dlpack.importing(torch._C._from_dlpack)  # type: ignore[assignment]
    if hasattr(torch.utils.dlpack, "_from_dlpack"):  # torch 2.7 imports it by name
        torch.utils.dlpack._from_dlpack = torch._C._from_dlpack
    for name in vars(torch._C).keys() & {"_to_dlpack", "_to_dlpack_versioned"}:  # the second came with torch 2.9
        setattr(torch._C, name, dlpack.exporting(getattr(torch._C, name)))
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = torch._C._to_dlpack


def _allow_old_names_with_the_new(_: Any) -> None:
    """A class that the user has marked safe for `weights_only` is so under the name that release 0.1.0 stored, too."""
    allowed: Callable[[], dict[str, Any]] = torch._weights_only_unpickler._get_user_allowed_globals

    def with_old_names() -> dict[str, Any]:
        from drynpu.device import MOVED

        ours = {name.rpartition(".")[2]: value for name, value in allowed().items() if name.startswith("torch_npu.")}
        return {old: ours[name] for old in MOVED if (name := old.rpartition(".")[2]) in ours} | allowed()

    torch._weights_only_unpickler._get_user_allowed_globals = with_old_names


def _describe_storages_in_checkpoints(_: Any) -> None:
    """torch has a registry for this in C++, but before 2.8 a backend cannot reach it."""
    torchs_own: Any = torch._utils.get_tensor_metadata

    def get_tensor_metadata(tensor: torch.Tensor) -> dict[str, bool]:
        return {**torchs_own(tensor), **checkpoints.describe_storage(tensor)}

    torch._utils.get_tensor_metadata = get_tensor_metadata


def _fill_new_memory_when_asked(deterministic: Any) -> None:
    """The card fills it once this has been set, and not for torch's default."""
    torchs = type(deterministic).fill_uninitialized_memory

    def set_both(module: Any, is_on: bool) -> None:
        torchs.fset(module, is_on)
        core.native.fill_new_memory(is_on)

    type(deterministic).fill_uninitialized_memory = property(torchs.fget, set_both)


def _refuse_the_legacy_format(serialization: Any) -> None:
    serialization._legacy_save = checkpoints.marking_pickles(serialization._legacy_save)
    torch.UntypedStorage._write_file = checkpoints._write_file  # type: ignore[method-assign, assignment]


def _start_the_device_before_workers(dataloader: Any) -> None:
    """The vendor's does, so a forked worker can never use the card, even if its parent has not yet."""
    initialize = dataloader._MultiProcessingDataLoaderIter.__init__

    @wraps(initialize)
    def after_the_device(*args: Any, **kwargs: Any) -> None:
        if devices.is_available():
            with suppress(RuntimeError):  # in a child that was itself forked
                devices._lazy_init()
        initialize(*args, **kwargs)

    dataloader._MultiProcessingDataLoaderIter.__init__ = after_the_device


def _note_pooling_indices(functional: Any) -> None:
    """Each of these chooses between two functions by `return_indices`. TorchScript keeps its own record of them."""
    for pool in (functional.max_pool1d, functional.max_pool2d):
        cell = dict(zip(pool.__code__.co_freevars, pool.__closure__, strict=True))["if_true"]
        cell.cell_contents = noting_indices(cell.cell_contents)


def _lay_out_fake_results(_: Any) -> None:
    """Fake kernels give the CPU's strides on any device."""
    dispatch = torch._subclasses.FakeTensorMode.dispatch

    def dispatch_as_on_card(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from drynpu.compile import layouts

        return layouts.fake_call(mode, partial(dispatch, mode, op, types, args, kwargs), op, args, kwargs or {})

    torch._subclasses.FakeTensorMode.dispatch = dispatch_as_on_card  # type: ignore[method-assign, assignment]


def _keep_rules_out_of_fake_kernels(_: Any) -> None:
    """They only work out shapes."""
    torch._subclasses.FakeTensorMode.dispatch = one_kernel(torch._subclasses.FakeTensorMode.dispatch)  # type: ignore[method-assign]


def _keep_rules_out_of_printing(_: Any) -> None:
    """It only measures the numbers' width."""
    torch._tensor_str._Formatter.__init__ = one_kernel(torch._tensor_str._Formatter.__init__)  # type: ignore[method-assign]


def _run_backward_on_the_calling_thread(_: Any) -> None:
    """As for the CPU, whose arithmetic this is.

    Autograd's device threads ignore later calls to torch.set_num_threads, do not exist for a device that
    arrives after the first backward, and abort a process that exits while they are still tidying up.
    """
    run_backward = torch.autograd._engine_run_backward

    def run_here(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_here
