"""The calls of the device's kernels that a traced operator stands for.

Eagerly, `zeros` reaches the device as `empty` and `zero_`, and the rules see those. A tracer sees only `zeros`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._library.utils import lookup_op
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from drynpu import core
from drynpu.rules import evaluator
from drynpu.rules.install import GATED, listener

_KEYS = torch._C.DispatchKey
_GUESS = 2  # for a size or a number that depends on the data


class KernelCall(NamedTuple):
    op: OpOverload
    args: Any
    kwargs: dict[str, Any]


def kernel_calls(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[KernelCall]:
    is_kernel, composite_key = _kernels_of(op)
    calls = [KernelCall(op, args, kwargs)] if is_kernel else []
    if composite_key is None or (is_kernel and evaluator.is_settled(op, args, kwargs)):
        return calls
    described = tree_map(_describe, (args, kwargs))
    return calls + _expand(op, composite_key, _Arguments(described), core.native.in_kernel())


def eager_calls(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[list[KernelCall], list[KernelCall]]:
    """Those of the call and those of its backward, for an operator that is traced by another formula than eager's."""
    return _rehearse(op, _Arguments(tree_map(_describe, (args, kwargs))), torch.is_grad_enabled())


def composite_orders(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[list[int] | None]:
    """`order_of` each result, as the device's steps for a composite leave it. Nothing where that is not known."""
    key = _kernels_of(op)[1]
    return _orders(op, key, _Arguments(tree_map(_describe, (args, kwargs)))) if key else []


def hint_of(number: Any) -> Any:
    """Its value in the call that is being traced."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _GUESS if number.node.hint is None else number.node.hint
    return number


def order_of(tensor: Tensor) -> list[int]:
    """The dimensions that take room, from the outermost in memory."""
    strides = [hint_of(stride) for stride in tensor.stride()]
    dims = [dim for dim, size in enumerate(tensor.shape) if hint_of(size) > 1 and strides[dim]]
    return sorted(dims, key=lambda dim: -strides[dim])


@cache
def _kernels_of(op: OpOverload) -> tuple[bool, Any]:
    """Whether the device has a kernel of its own for `op`, and the key of a kernel that calls other operators."""

    def has(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))

    if op.is_view or not torch._C._dispatch_has_kernel(op.name()):
        return False, None
    if has(_KEYS.PrivateUse1) and op.name() not in GATED:
        return True, None
    composites = _KEYS.CompositeExplicitAutogradNonFunctional, _KEYS.CompositeExplicitAutograd
    return op.name() in GATED, next(filter(has, composites), None)


@dataclass(frozen=True)
class _Layout:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def tensor(self) -> Tensor:
        tensor = torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)
        return tensor.requires_grad_(self.requires_grad)


class _Arguments(str):
    """Described arguments, as a key for the cache: their lists are not hashable."""

    def __init__(self, described: Any) -> None:
        self.described = described


def _describe(value: Any) -> Any:
    """With the sizes of the call that is being traced, since a composite's C++ would fix symbolic ones."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        sizes, strides = (tuple(map(hint_of, numbers)) for numbers in (value.shape, value.stride()))
        return _Layout(sizes, strides, value.dtype, value.device, value.requires_grad)
    return None if isinstance(value, Tensor) else hint_of(value)


class _Listing(TorchDispatchMode):
    def __init__(self, in_kernel: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[KernelCall] = []
        self._in_kernel = in_kernel

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if core.native.in_kernel() == self._in_kernel:  # or it is a step of a kernel that the composite has called
            self.calls += kernel_calls(func, args, kwargs or {})
        # A composite passes a number on, as `linspace` does its ends. On a truth value it would branch.
        if func is torch.ops.aten._local_scalar_dense.default and args[0].dtype != torch.bool:
            return complex(_GUESS) if args[0].is_complex() else float(_GUESS) if args[0].is_floating_point() else _GUESS
        return func(*args, **(kwargs or {}))

    def _add_gated(self, overload: str, arguments: dict[str, Any]) -> None:
        """The core's own composites, such as `matmul`, stand above autograd, where a mode sees only their steps."""
        op, kwargs = lookup_op(overload), dict(arguments)
        args = [kwargs.pop(each.name) for each in op._schema.arguments if not each.kwarg_only]
        self.calls.append(KernelCall(op, args, kwargs))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        token = listener.set(self._add_gated)
        try:
            with self:
                yield
        finally:
            listener.reset(token)


@contextlib.contextmanager
def _apart_from_the_trace(grad_enabled: bool) -> Iterator[None]:
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError),  # it reads values: keep the calls so far
    ):
        yield


@lru_cache(maxsize=4096)
def _expand(op: OpOverload, key: Any, arguments: _Arguments, in_kernel: bool) -> list[KernelCall]:
    listing = _Listing(in_kernel)
    with _apart_from_the_trace(grad_enabled=False):
        args, kwargs = tree_map_only(_Layout, _Layout.tensor, arguments.described)
        with listing.listening():
            op._op_dk(key, *args, **kwargs)
    return listing.calls


@lru_cache(maxsize=4096)
def _orders(op: OpOverload, key: Any, arguments: _Arguments) -> list[list[int] | None]:
    with _apart_from_the_trace(grad_enabled=False):
        args, kwargs = tree_map_only(_Layout, _Layout.tensor, arguments.described)
        results = [leaf for leaf in tree_leaves(op._op_dk(key, *args, **kwargs)) if isinstance(leaf, Tensor)]
        return [order_of(x) if x.layout == torch.strided and _is_dense(x) else None for x in results]
    return []


@lru_cache(maxsize=1024)
def _rehearse(op: OpOverload, arguments: _Arguments, grad_enabled: bool) -> tuple[list[KernelCall], list[KernelCall]]:
    forward, backward = _Listing(in_kernel=False), _Listing(in_kernel=False)
    with _apart_from_the_trace(grad_enabled):
        args, kwargs = tree_map_only(_Layout, _Layout.tensor, arguments.described)
        with forward.listening():
            results = op(*args, **kwargs)
        if outputs := differentiable(results):
            gradients = [torch.empty_like(output) for output in outputs]
            with backward.listening():
                torch.autograd.grad(outputs, differentiable((args, kwargs)), gradients, allow_unused=True)
    return forward.calls, backward.calls


def _is_dense(tensor: Tensor) -> bool:
    order = order_of(tensor)
    return tensor.permute([*order, *(dim for dim in range(tensor.dim()) if dim not in order)]).is_contiguous()


def differentiable(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
