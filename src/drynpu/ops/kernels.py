"""The kernels of a recorded operator: device, fake and autograd, or composite."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from drynpu import core
from drynpu.ascend.operators import FAIL_IN_BACKWARD, NAMESPACES
from drynpu.core.kernel_scope import one_kernel
from drynpu.findings import record
from drynpu.ops.call import NULL_ARGUMENT, Call, Out
from drynpu.ops.hollow import planned_results
from drynpu.ops.registry import Backward, Operator
from drynpu.rules import evaluator
from drynpu.sizing import sizing

# The vendor gives these operators no autocast policy: they take what they are handed. So must their formulas.
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_COMPUTE_NOTHING = ("get_npu_format", "empty_with_format")


def _tensors(arguments: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list):
            yield from ((name, item) for item in value if isinstance(item, Tensor))


def _any_requires_grad(values: list[Any]) -> bool:
    for value in values:
        if value.requires_grad if isinstance(value, Tensor) else isinstance(value, list) and _any_requires_grad(value):
            return True
    return False


class Kernels:
    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    @cached_property
    def op(self) -> Any:
        name, _, overload = self.operator.overload.partition(".")
        return getattr(getattr(getattr(torch.ops, NAMESPACES[name]), name), overload or "default")

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {argument.name: argument.default_value for argument in self.op._schema.arguments}

    @cached_property
    def required(self) -> list[str]:
        """torch lets None stand for any tensor."""
        tensors = (each.name for each in self.op._schema.arguments if isinstance(each.type, torch.TensorType))
        return [name for name in tensors if name not in self.operator.may_be_none]

    @cached_property
    def pack(self) -> Callable[[Sequence[Any]], Any]:
        """From a sequence of results to what the schema returns."""
        returns = self.op._schema.returns
        if not returns:
            return lambda _: None
        if len(returns) > 1:
            return tuple
        return list if isinstance(returns[0].type, torch.ListType) else lambda results: results[0]

    @cached_property
    def node(self) -> Any:
        """Named so that a result's grad_fn reads as on the card: NpuRmsNormBackward."""
        return type(self.operator.name.title().replace("_", ""), (_Node,), {})

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}

    def begin(self, args: Sequence[Any], kwargs: dict[str, Any], is_trial: bool = False) -> Call:
        arguments = self.bind(args, kwargs)
        call, device = Call(self.operator.name, arguments), None
        call.is_nested = is_trial or core.native.in_kernel()
        evaluator.judge(self.op.name().removeprefix("aten::"), arguments)
        call.is_recorded = bool(evaluator.taken_dtype(core.profile(), self.op.name(), arguments))
        for name in self.required:
            if arguments[name] is None:
                call.fail(f"Expected a proper Tensor but got null for argument {name}", NULL_ARGUMENT)
        for name, tensor in _tensors(arguments):
            if name in self.operator.host_arguments:
                call.require(not tensor.is_npu, f"the {name} tensor must be on CPU")  # type: ignore[attr-defined]
                continue
            device = device or tensor.device
            if tensor.is_cpu or tensor.device != device:
                wanted = "an NPU tensor" if tensor.is_cpu else device
                found = f"Expected {wanted}, but {name} is on {tensor.device}"
                call.fail(f"Expected all tensors to be on the same device. {found}")
        call.device = device or arguments.get("device", torch.device("npu")) or torch.device("cpu")
        if self.operator.plan:
            call.results = self.operator.plan(call)
        return call

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.begin(args, kwargs)
        if self.operator.only_delegates:
            return self.operator.formula(call)
        results = self.run_formula(call)
        # A composite's kernel also runs while it is traced.
        if not (call.is_nested or torch._C._get_dispatch_mode(_FAKE)):
            self.count()
        return results

    @cached_property
    def count(self) -> Callable[[], None]:
        if (name := self.operator.name) in _COMPUTE_NOTHING:
            return lambda: None
        if NAMESPACES[name] == "aten":
            return partial(record.count_call, "other_operators")
        return partial(record.count_call, "fused_operators", name)

    @one_kernel
    def run_formula(self, call: Call) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            results = (sizing().shapes_only and planned_results(call)) or self.operator.formula(call)
            if not self.operator.plan:
                return results
            return self.pack([_conform(*pair) for pair in zip(_as_sequence(results), call.results, strict=True)])

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.begin(args, kwargs)
        if any(result.alias_info for result in self.op._schema.returns):
            return self.pack(call.results)
        return self.pack([_placeholder(out, call.device) for out in call.results])

    def functionalize(self, target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """torch derives this only for an operator that does not return what it writes."""
        return target.copy_(getattr(torch.ops.npu, self.operator.name.removesuffix("_"))(target, *args, **kwargs))

    def autograd(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self.op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)

        if forward_ad._current_level >= 0:
            self.refuse_tangents(self.bind(args, kwargs))
        if not (torch.is_grad_enabled() and self.op._schema.returns and _any_requires_grad([*args, *kwargs.values()])):
            return run()
        if self.operator.detour and (results := self.operator.detour(self.begin(args, kwargs, is_trial=True))):
            return results
        arguments = self.bind(args, kwargs)
        tangents_were_on = torch._C._is_fwd_grad_enabled()

        def run_for_outer_transforms() -> Any:
            """A node's forward starts with both modes of differentiation off."""
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(tangents_were_on):
                return run()

        inputs = (tensor for _, tensor in _tensors(arguments))
        if not torch._C._are_functorch_transforms_active():
            return self.pack(self.node.apply(self.operator, arguments, run, *inputs))
        with enable_single_level_autograd_function():
            return self.pack(self.node.apply(self.operator, arguments, run_for_outer_transforms, *inputs))

    def refuse_tangents(self, arguments: dict[str, Any]) -> None:
        for name, tensor in _tensors(arguments):
            if tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(
                    f"Trying to use forward AD with {self.operator.name} that does not support it: {name} has a "
                    "tangent. Use reverse mode, or torch's own operators."
                )


def _as_sequence(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else (results,)


def _conform(result: Any, out: Any) -> Any:
    if not isinstance(out, Out):
        return result
    if result.dtype != out.dtype:
        result = result.to(out.dtype, memory_format=torch.contiguous_format)
    return result.contiguous()


def _placeholder(out: Any, device: torch.device) -> Any:
    if isinstance(out, Tensor):
        return torch.empty_like(out)
    if not isinstance(out, Out):
        return out
    shape = [torch.library.get_ctx().new_dynamic_size() if size is None else size for size in out.shape]
    return torch.empty(shape, dtype=out.dtype, device="cpu" if out.on_host else device)


def meet_no_backward(name: str) -> None:
    if name in FAIL_IN_BACKWARD and not core.settings().release.lacks("errors in backward"):
        raise RuntimeError(f"derivative for npu::{name} is not implemented. Train with the operators that it fuses.")
    warnings.warn(
        f"npu::{name}: an autograd kernel was not registered to the Autograd key(s). "
        "The card has no backward for this operator, so no gradient flows through it.",
        stacklevel=2,
    )


class _Node(torch.autograd.function._SingleLevelFunction):
    """In place of torch.library.register_autograd, which refuses keyword-only tensors and torch.func.

    The dispatcher calls the autograd kernel once for each transform, so a node serves one level.
    """

    @staticmethod
    def forward(ctx: Any, operator: Operator, arguments: dict[str, Any], run: Any, *_: Tensor) -> tuple[Any, ...]:
        results = tuple(_as_sequence(run()))
        ctx.operator, ctx.inputs = operator, [name for name, _ in _tensors(arguments)]
        ctx.set_materialize_grads(False)
        if backward := operator.backward:
            ctx.options = {name: value for name, value in arguments.items() if name not in ctx.inputs}
            ctx.results = [None if isinstance(result, Tensor) else result for result in results]
            ctx.save_for_backward(*(results[key] if isinstance(key, int) else arguments[key] for key in backward.saves))
            others = (result for index, result in enumerate(results) if index not in backward.differentiable)
            ctx.mark_non_differentiable(*(result for result in others if isinstance(result, Tensor)))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        backward = ctx.operator.backward
        found: list[Tensor | None] = [None] * len(ctx.inputs)
        if backward is None and ctx.operator.is_gradient:
            raise NotImplementedError(f"{ctx.operator.name} has no derivative, so there is no double backward.")
        if backward is None:
            meet_no_backward(ctx.operator.name)
        elif any(grads[index] is not None for index in backward.differentiable):
            saved = dict(zip(backward.saves, ctx.saved_tensors, strict=True))
            call = Call(ctx.operator.name, ctx.options | {key: saved[key] for key in saved if isinstance(key, str)})
            call.results = [saved.get(index, result) for index, result in enumerate(ctx.results)]
            found = _gradients(backward, call, [grads[index] for index in backward.differentiable], ctx.inputs)
        return None, None, None, *found


@one_kernel
def _gradients(backward: Backward, call: Call, grads: list[Tensor | None], inputs: list[str]) -> list[Tensor | None]:
    by_name = backward.gradients(call, *grads)
    return [by_name.get(name) for name in inputs]
