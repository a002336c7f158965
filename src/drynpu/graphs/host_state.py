"""Refuses captured code whose work on the host a replay would have to repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from drynpu import enforce
from drynpu.findings.locate import Place, places
from drynpu.graphs.buffers import Buffers
from drynpu.state.capture import capture

# Why a host tensor would hold something else in the next run. Each completes "a host tensor that".
_RANDOM = "is random"
_UPDATED = "the captured code updates"
_UNFILLED = "only a replay fills"
_OVERWRITERS = ("copy_", "fill_", "zero_")


def _refuse(cause: str, place: Place | None = None) -> None:
    enforce.refuse("capture-host-state", place=place, operator=cause)


def _key(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class HostState(TorchFunctionMode):
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._made: set[StorageWeakRef] = set()  # by the captured code
        self._varying: dict[StorageWeakRef, str] = {}
        self._optimizers: dict[Optimizer, tuple[list[object], Place]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self, register_optimizer_step_pre_hook(self._before_step):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """These reads bypass the dispatcher."""
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__) and is_on_host(args[0]):
            self._check_read(args[0], (_UNFILLED,))
        if function is Tensor.__repr__ and args[0].is_npu and args[0].numel():
            # Ahead of its reads: an error inside torch's printer leaves a guard to spoil the thread's state later.
            enforce.refuse("capture-sync", operator="printing a tensor")
        return function(*args, **(kwargs or {}))

    def host_call(self, op: Any, tensors: Sequence[Tensor], written: Sequence[Tensor], result: Sequence[Any]) -> None:
        """An operator has run on these host tensors alone."""
        name = op._schema.name.partition("::")[2]
        if name == "lift_fresh":
            self._made.add(_key(tensors[0]))
        if op.is_view or torch.Tag.inplace_view in op.tags or name in ("is_pinned", "record_stream"):
            return
        updates = name.endswith("_") and name not in _OVERWRITERS
        read = [tensor for tensor in tensors if updates or not any(tensor is target for target in written)]
        for tensor in read:
            self._check_read(tensor, (_UNFILLED, _UPDATED) if name == "_local_scalar_dense" else (_UNFILLED,))
        cause = next(filter(None, map(self._varying.get, map(_key, read))), "")
        cause = cause or _RANDOM * (torch.Tag.nondeterministic_seeded in op.tags)
        made = {_key(tensor) for tensor in result if is_on_host(tensor)} - set(map(_key, tensors))
        self._made |= made
        if cause:
            self._varying.update(dict.fromkeys([*made, *map(_key, written)], cause))
        for tensor in written:
            if self._buffers.knows(tensor):
                _refuse("the host writes a tensor that a captured copy uses")
            if not cause and _key(tensor) not in self._made and _key(tensor) in map(_key, read):
                self._varying[_key(tensor)] = _UPDATED

    def card_call(self, tensors: Sequence[Tensor], filled: Sequence[Tensor], reads_late: bool) -> None:
        """A recorded call reads these host tensors, now or else at each replay, and fills those."""
        self._varying.update(dict.fromkeys(map(_key, filled), _UNFILLED))
        for tensor in tensors:
            self._check_read(tensor, (_RANDOM, _UPDATED) if reads_late else (_RANDOM, _UPDATED, _UNFILLED))

    def check_optimizers(self) -> None:
        for optimizer, (before, place) in self._optimizers.items():
            if _outside_the_graph(optimizer) != before:
                _refuse(f"{type(optimizer).__name__}'s state is made, replaced or changed on the host", place)

    def _check_read(self, tensor: Tensor, causes: Sequence[str]) -> None:
        if (cause := self._varying.get(_key(tensor))) in causes:
            _refuse(f"it depends on a host tensor that {cause}")

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if capture.recorder is None or capture.recorder.host is not self:  # another thread's
            return
        if not all(group.get("capturable", True) or group.get("fused") for group in optimizer.param_groups):
            _refuse(f"{type(optimizer).__name__}'s param_groups' capturable is False")
        elif optimizer not in self._optimizers:
            self._optimizers[optimizer] = _outside_the_graph(optimizer), places()[0]


def is_on_host(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided


def _outside_the_graph(optimizer: Optimizer) -> list[object]:
    """Its numbers, and where its tensors on the card are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return [
            (value.tolist() if value.is_cpu else value.data_ptr()) if isinstance(value, Tensor) else value
            for value in tree_leaves([optimizer.param_groups, list(optimizer.state.values())])
            if isinstance(value, Tensor | int | float)
        ]
