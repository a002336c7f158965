"""Every change that the backend makes to torch's own names, each with its reason."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from drynpu import compat, enforce
from drynpu.ascend.rules import RULES
from drynpu.hccl import functions
from drynpu.patching import patch
from drynpu.rules.lists import is_handed_the_scaler

GROUPS = "an hccl process group"

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|send|recv)")


def apply() -> None:
    # The vendor adds these to torch.distributed, and libraries probe for the first.
    dist.is_hccl_available = functions.is_hccl_available  # type: ignore[attr-defined]
    dist.reinit_process_group = functions.reinit_process_group  # type: ignore[attr-defined]
    # It replaces these two with its own, on every backend.
    dist.gather = distributed_c10d.gather = functions.without_group_dst(dist.gather, 5)
    dist.gather_object = distributed_c10d.gather_object = functions.without_group_dst(dist.gather_object, 4)
    patch("torch", GROUPS, _make_hccl_the_default_of_its_groups)
    patch("torch.distributed.nn.functional", "the gradient of _all_gather_base", _differentiate_all_gather_base)
    patch("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler on the npu", _scale_on_the_card_by_default)
    patch("torch.distributed.pipelining.stage", "pipelining on the npu", _let_pipeline_stages_greet)
    _note_data_parallel()


def add_backend_members(names: Iterable[str], find_member: Callable[[Any, str], Any]) -> None:
    """Python sees a backend from C++ without bindings as a plain Backend. This gives it HCCL's own members."""
    backend: Any = torch._C._distributed_c10d.Backend
    backend.__getattr__ = find_member
    for name in vars(backend).keys() & set(names):  # such as `options`, which later releases give every backend
        setattr(backend, name, _OursFirst(name, find_member, vars(backend)[name]))


@dataclass
class _OursFirst:
    name: str
    find_member: Callable[[Any, str], Any]
    torchs: Any

    def __get__(self, backend: Any, owner: type | None = None) -> Any:
        with contextlib.suppress(AttributeError):
            return self.find_member(backend, self.name)
        return self.torchs.__get__(backend, owner)


def _make_hccl_the_default_of_its_groups(_: Any) -> None:
    """With no backend named, or several, torch gives a group a default that it does not have.

    DDP's logger and destroy_process_group ask for that default.
    """
    new_group = distributed_c10d._new_process_group_helper

    @functools.wraps(new_group)
    def new_group_with_default(*args: Any, **kwargs: Any) -> Any:
        group, store = new_group(*args, **kwargs)
        backends = distributed_c10d._world.pg_backend_config.get(group, "")
        if "npu:hccl" in backends:
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        elif "gloo" in backends:
            _report_groups_without_the_card()
        return group, store

    distributed_c10d._new_process_group_helper = new_group_with_default


def _note_data_parallel() -> None:
    """It spreads a module over the cards whenever there are any, with CUDA's means."""
    initialize = torch.nn.DataParallel.__init__

    @functools.wraps(initialize)
    def noting(*args: Any, **kwargs: Any) -> None:
        enforce.refuse("data-parallel")
        initialize(*args, **kwargs)

    torch.nn.DataParallel.__init__ = noting  # type: ignore[method-assign]


@functools.cache
def _report_groups_without_the_card() -> None:
    """torch refuses npu tensors to a gloo group, in C++. Once there is such a group, that is a finding as well."""

    def reporting(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if not str(error).startswith(RULES["gloo-on-npu"].card_says):
                    raise
                raise enforce.refusal("gloo-on-npu") or error from None

        return call

    for name in [name for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name)]:
        setattr(dist.ProcessGroup, name, reporting(getattr(dist.ProcessGroup, name)))
    for name in ("_verify_params_across_processes", "_broadcast_coalesced"):  # DDP's first steps
        setattr(dist, name, reporting(getattr(dist, name)))


def _differentiate_all_gather_base(functional: ModuleType) -> None:
    """torch's backward refuses every backend but its own GPU ones; the vendor's takes hccl."""
    for_other_backends = functional._AllGatherBase.backward

    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if gradient.device.type != "npu":
            return for_other_backends(ctx, gradient)
        share = gradient.new_empty(len(gradient) // dist.get_world_size(ctx.group), *gradient.shape[1:])
        group: Any = ctx.group or dist.group.WORLD
        group._reduce_scatter_base(share, gradient.contiguous()).wait()
        return None, share, None

    functional._AllGatherBase.backward = staticmethod(backward)


def _scale_on_the_card_by_default(module: ModuleType) -> None:
    """As the vendor's ShardedGradScaler does. torch's defaults to cuda, and turns itself off without it."""
    initialize = module.ShardedGradScaler.__init__
    initialize.__defaults__ = tuple("npu" if value == "cuda" else value for value in initialize.__defaults__)
    torchs_step = module.ShardedGradScaler.step

    @functools.wraps(torchs_step)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and scaler._device == "npu":
            is_handed_the_scaler(optimizer)  # for its refusal: torch's own step hands the scaler to one that takes it
        return torchs_step(scaler, optimizer, *args, **kwargs)

    module.ShardedGradScaler.step = step


def _let_pipeline_stages_greet(module: ModuleType) -> None:
    """Ranks that disagree on a dtype are refused here, and this disagreement of torch's own does no harm."""
    if greeting := getattr(module.PipelineStage, "_get_init_p2p_neighbors_ops", None):
        module.PipelineStage._get_init_p2p_neighbors_ops = compat.with_matching_dtypes(greeting)
