"""Every change that the transfer makes to torch's own names, each with its reason."""

from __future__ import annotations

import importlib
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce, wraps
from types import ModuleType
from typing import Any

import torch
from torch.utils import _device, _triton

from drynpu import compat
from drynpu.ascend import transfer
from drynpu.errors import say
from drynpu.npu.profiler.folders import tensorboard_trace_handler
from drynpu.npu.profiler.options import ProfilerActivity
from drynpu.npu.profiler.profile import _KinetoProfile, profile
from drynpu.npu.profiler.schedule import ProfilerAction, Schedule
from drynpu.npu.transfer import libraries, traps
from drynpu.npu.transfer.arguments import (
    converting_backends,
    converting_class,
    converting_devices,
    dropping_cuda_config,
)
from drynpu.patching import patch, require
from drynpu.state.properties import _NPUDeviceProperties

_ASK_FOR_THE_GPU_TYPE = [
    f"torch._inductor.{name}" for name in ("utils", "autotune_process", "fx_passes.joint_graph", "fx_passes.post_grad")
]
_NOTICE = """transfer_to_npu is in force:
  Tensor.cuda, Module.cuda, torch.cuda.* and torch.cuda.amp.* are replaced with their npu counterparts.
  torch.cuda.DoubleTensor is replaced with torch.npu.FloatTensor.
  The nccl backend of torch.distributed is replaced with hccl.
  A cuda device is replaced with npu in torch's factories, torch.load, Tensor.to, Tensor.new_* and Module.to."""


def apply() -> None:
    patch("torch", "transfer_to_npu", _transfer)
    require("transfer_to_npu")


def _transfer(_: Any) -> None:
    # These look at CUDA and at torch's functions as they load, and have to see the real ones.
    for name in ("torch._inductor.compile_fx", *_ASK_FOR_THE_GPU_TYPE):
        importlib.import_module(name)
    _device._device_constructors()  # cached; `with torch.device(...)` knows the factories by identity

    _announce()
    npu = torch.get_device_module("npu")
    _replace_cuda_module(npu)
    _convert_tensors()
    _replace_profiler()
    _disable_scripting()
    _keep_compilers_off_cuda()
    patch("torch", "noting what the transfer leaves", _watch_for_traps)
    if torch.distributed.is_available():
        _convert_distributed()
    libraries.run_in(_without_cuda)


def _convert(owner: object, names: str) -> None:
    for name in names.split():
        if function := getattr(owner, name, None):
            setattr(owner, name, converting_devices(function))


def _copy(source: object, target: object, names: Iterable[str]) -> None:
    """A name that drynpu's torch.npu lacks stays CUDA's."""
    for name in names:
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def _announce() -> None:
    warnings.filterwarnings("once")  # the vendor's does so too; Python hides an ImportWarning by default
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (str(torch.distributed.get_rank()) if in_group else os.environ.get("RANK") or "0") == "0":
        warnings.warn(_NOTICE, ImportWarning, stacklevel=1)


def _replace_cuda_module(npu: Any) -> None:
    """Public names only, and those of three submodules: torch.cuda.memory.empty_cache, say, stays CUDA's."""
    cuda: Any = torch.cuda
    for module, further in transfer.CUDA_MODULES.items():
        source, target = (reduce(getattr, module.split(".")[1:], root) for root in (npu, cuda))
        _copy(source, target, [*source.__all__, *further.split()])
    for name in ("common", "grad_scaler"):
        sys.modules[f"torch.cuda.amp.{name}"] = getattr(npu.amp, name)
    _convert(npu.memory, "_record_memory_history _snapshot")
    _copy(npu.memory, cuda.memory, transfer.CUDA_MEMORY_FUNCTIONS)
    npu._lazy_call(lambda: _copy(npu, cuda, ["default_generators"]))
    vars(cuda).update({name: getattr(npu, other) for name, other in transfer.CUDA_RENAMES.items()})
    torch._C._host_emptyCache = npu.host_empty_cache


def _convert_tensors() -> None:
    """Tensors, modules and storages, and whatever else is made for a device."""
    for dotted, names in transfer.DEVICE_ARGUMENTS.items():
        _convert(pkgutil.resolve_name(dotted), names)
    for owner, name in (
        (torch.Tensor, "cuda"),
        (torch.Tensor, "is_cuda"),
        (torch.nn.Module, "cuda"),
        (torch.storage.TypedStorage, "is_cuda"),
    ):
        setattr(owner, name, getattr(owner, name.replace("cuda", "npu")))
    for name in transfer.DEVICE_CLASSES:
        setattr(torch, name, converting_class(getattr(torch, name)))
    # A lazy module's parameters allow a few methods, which they know by identity.
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.to)  # type: ignore[attr-defined]


def _replace_profiler() -> None:
    profiler: Any = torch.profiler
    profiler.profile = dropping_cuda_config(profile)
    profiler.schedule, profiler.ProfilerAction = Schedule, ProfilerAction
    profiler.tensorboard_trace_handler = tensorboard_trace_handler
    profiler.ProfilerActivity.CUDA = ProfilerActivity.NPU
    _convert(_KinetoProfile, "export_memory_timeline")
    _convert(torch.autograd.profiler_util.Kernel, "__new__")


def _disable_scripting() -> None:
    """TorchScript cannot compile the wrappers."""
    message = "torch.jit.script and torch.jit.script_method will be disabled by transfer_to_npu."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    jit: Any = torch.jit
    jit.script = lambda obj, *args, **kwargs: obj
    jit.script_method = lambda fn: fn


def _keep_compilers_off_cuda() -> None:
    """torch.cuda.is_available() is now true, which would lead them to Triton and to CUDA's properties."""
    probes = {name: probe for name, probe in vars(_triton).items() if re.fullmatch(r"has_triton(.*tma.*)?", name)}
    for module in [module for name, module in sys.modules.copy().items() if name.startswith("torch.")]:
        members = getattr(module, "__dict__", {})
        members.update({name: _no_triton for name, probe in probes.items() if members.get(name) is probe})
    for name in _ASK_FOR_THE_GPU_TYPE:
        vars(sys.modules[name])["get_gpu_type"] = _card_type
    # Dynamo lists torch's functions by identity, on first use.
    torch._dynamo.trace_rules._disallowed_callable_ids.function_ids = None


def _no_triton(*args: object, **kwargs: object) -> bool:
    return False


def _card_type() -> str:
    return "npu"


def _convert_distributed() -> None:
    from drynpu.hccl.process_group import ProcessGroupHCCL

    dist: Any = torch.distributed
    c10d = dist.distributed_c10d
    dist.init_process_group = converting_backends(converting_devices(dist.init_process_group))
    c10d._new_group_with_tag = converting_backends(c10d._new_group_with_tag)
    dist.is_nccl_available = dist.is_hccl_available
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupHCCL
    # As in the CPU build that runs beside a card. A CUDA build would call NCCL's own methods on the class above.
    c10d._NCCL_AVAILABLE = False
    dist.Backend.default_device_backend_map.pop("cuda", None)
    _let_broadcast_through(c10d)
    _convert(dist.ProcessGroup, "_get_backend")
    _convert(dist.device_mesh, "init_device_mesh")
    _convert(dist.device_mesh.DeviceMesh, "__init__")
    _convert(torch.nn.parallel.DistributedDataParallel, "__init__")
    patch(
        "torch.distributed.fsdp", "transferring FSDP", lambda fsdp: _convert(fsdp.FullyShardedDataParallel, "__init__")
    )
    patch("torch.distributed.pipelining.stage", "transferring a pipeline", _convert_pipeline_stages)
    # They would answer "cuda", and copy a checkpoint's tensors on a CUDA stream.
    vars(torch._utils)["_get_available_device_type"] = _card_type
    patch(
        "torch.distributed.checkpoint.filesystem",
        "transferring a distributed checkpoint",
        lambda files: _copy(torch._utils, files, ["_get_available_device_type"]),
    )


def _let_broadcast_through(c10d: ModuleType) -> None:
    """From torch 2.12 it indexes the capability, which is None. Only the source says that the card fails there."""
    get_capability = torch.cuda.get_device_capability

    @wraps(get_capability)
    def get_device_capability(device: Any = None) -> Any:
        capability = get_capability(device)
        if capability is None and sys._getframe(1).f_globals is vars(c10d):
            _advise_a_capability()
            return 0, 0
        return capability

    torch.cuda.get_device_capability = get_device_capability


@cache
def _advise_a_capability() -> None:
    say(
        "under transfer_to_npu, this torch's broadcast reads the device capability, which an NPU lacks. "
        "On the card, set TORCH_NPU_DEVICE_CAPABILITY=8.0."
    )


def _convert_pipeline_stages(stage: ModuleType) -> None:
    _convert(stage.PipelineStage, "__init__")
    _convert(stage, "build_stage")


def _watch_for_traps(_: Any) -> None:
    """Not the vendor's: these only add notes, for what its transfer leaves."""
    # Dynamo is to know torch's functions as they are now, and to trace through what wraps them from here on.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    cuda: Any = torch.cuda

    def watch(owner: object, name: str, check: traps.Check) -> None:
        setattr(owner, name, traps.watched(getattr(owner, name), check))

    for module in (cuda, cuda.memory, cuda.nvtx):
        for name in traps.functions_left_to_cuda(module):
            watch(module, name, partial(traps.note, "cuda-api", f"{module.__name__}.{name}"))
    for name in ["is_autocast_enabled"] * compat.autocast_asks_cuda() + ["get_autocast_gpu_dtype"]:
        watch(torch, name, partial(traps.check_autocast_question, name))
    for owner in (torch.Tensor, torch.nn.Module):
        watch(owner, "cuda", traps.check_moving)
    watch(torch.Tensor, "type", traps.check_type)
    for name in ("load", "from_file"):
        watch(torch, name, traps.check_file_name)
    watch(cuda, "get_device_capability", partial(traps.check_capability, "torch.cuda.get_device_capability"))
    for name in ("major", "minor"):
        setattr(_NPUDeviceProperties, name, property(partial(traps.note, "cuda-capability", f"a device's {name}")))
    for dotted in ("torch.backends.cudnn", "torch.backends.cuda.matmul"):
        watch(type(pkgutil.resolve_name(dotted)), "__setattr__", partial(traps.check_setting, dotted))
    cuda._lazy_init = traps.noting_unconverted_devices(cuda._lazy_init)
    watch(os, "putenv", traps.check_variable)
    traps.watch_variables()
    variable: Any = torch._dynamo.variables.TensorVariable
    if is_cuda := getattr(variable, "method_attr_is_cuda", None):
        variable.method_attr_is_cuda = lambda *args: traps.answer_traced_is_cuda(is_cuda, *args)


@contextmanager
def _without_cuda() -> Iterator[None]:
    """As beside a card. torch's own function may ask device_count, which is the npu's by now."""
    replaced, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = replaced
