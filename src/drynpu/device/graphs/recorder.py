"""Turns the operator calls of a capture into steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from drynpu.determinism import levels
from drynpu.device.graphs import syncs
from drynpu.device.graphs.buffers import Buffers
from drynpu.device.graphs.state import refuse_sync
from drynpu.device.graphs.steps import Generator, HostFunction, Recording, Step, call, convert, leaves
from drynpu.device.rules.enforce import NOT_SUPPORTED, error_code_line
from drynpu.device.runtime.random import _get_generator

_Key = torch._C.DispatchKey
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_WRITTEN_UNDECLARED = ("running_mean", "running_var")


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = Recording()
        self.buffers = Buffers()
        self._starts: dict[int, tuple[Generator, int, int]] = {}  # each generator, with its seed and offset

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._start_of(_get_generator())
        try:
            # Inductor's code bypasses the dispatcher, so it would leave no steps.
            with torch.compiler.set_stance("force_eager"), _Printing(), self:
                yield
        finally:
            self.buffers.undo()
            self._rewind_generators()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass first turns its call into plain ones
        kwargs = kwargs or {}
        values = list(leaves([args, *kwargs.values()]))
        tensors = [value for value in values if isinstance(value, Tensor)]
        devices = [tensor.device for tensor in tensors] + [value for value in values if isinstance(value, torch.device)]
        if not any(device.type == "npu" for device in devices):
            return op(*args, **kwargs)
        if key := _kernel_to_enter(op):
            with self:
                return op._op_dk(key, *args, **kwargs)
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise NotImplementedError(f"drynpu cannot capture {op} on a sparse tensor.")
        arguments = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        if op.namespace == "c10d":
            return self._record_collective(op, arguments)
        return self._record(op, arguments, next(device for device in devices if device.type == "npu"))

    def describe(self, value: Any) -> Any:
        """The host's values reach a kernel when it is launched, so later changes to them are not seen."""

        def view(tensor: Tensor) -> Any:
            return self.buffers.view(tensor if not tensor.is_cpu or self.buffers.knows(tensor) else tensor.clone())

        return convert(value, Tensor, view)

    def record_host_function(self, function: Callable[[], object]) -> None:
        self._add(HostFunction(function), {}, {}, None)

    def _record(self, op: Any, arguments: dict[str, Any], device: torch.device) -> Any:
        name = op._schema.name.partition("::")[2]
        if name == "lift_fresh" and arguments["self"].numel() and not self.buffers.knows(arguments["self"]):
            refuse_sync("making a tensor from the host's data")
        if op.namespace == "aten" and (cause := syncs.why_it_waits(name, arguments)):
            refuse_sync(cause)
        if name == "npu_fusion_attention" and arguments.get("keep_prob", 1) < 1 and not arguments.get("seed"):
            raise NotImplementedError(
                "drynpu cannot capture npu_fusion_attention with dropout, which returns its seed as an int: "
                "use npu_fusion_attention_v3."
            )
        if (source := syncs.transfer(name, arguments)) is not None and arguments.get("non_blocking"):
            self.buffers.view(source)  # read at each replay
        written = {} if torch.Tag.inplace_view in op.tags else {id(each): each for each in _written(op, arguments)}
        for tensor in written.values():
            self.buffers.before_writing(tensor)
        described = {key: self.describe(value) for key, value in arguments.items()}
        generator = arguments.get("generator") or _get_generator(device)
        start, offset = self._start_of(generator), generator.get_offset()
        result = _run_for_shapes(op, arguments, written)
        for key, value in arguments.items():
            if any(id(leaf) in written for leaf in leaves(value)):
                described[key] = self.describe(value)  # an out= tensor may have been resized
        results = {
            position: self.buffers.view(tensor, is_own=True)
            for position, tensor in enumerate(leaves(result))
            if isinstance(tensor, Tensor) and not self.buffers.knows(tensor)
        }
        if (results or written) and name not in _ALLOCATORS:
            draw = (generator, offset - start) if generator.get_offset() != offset else None
            self._add(op, described, results, draw)
        return result

    def _record_collective(self, op: Any, arguments: dict[str, Any]) -> Any:
        """Not run: the other ranks need not be capturing at this moment."""
        from drynpu.device.hccl import bridge

        self._add(op, {key: self.describe(value) for key, value in arguments.items()}, {}, None)
        outputs = next(iter(arguments.values()))
        promise, work = bridge.new_promise(list(leaves(outputs)))
        bridge.complete(promise, None)
        return (None, work, (outputs, work))[len(op._schema.returns)]

    def _add(self, op: Any, arguments: dict[str, Any], results: Any, draw: tuple[Generator, int] | None) -> None:
        step = Step(op, arguments, results, levels.current_level(), torch.get_default_dtype(), draw)
        self.recording.groups[-1].steps.append(step)

    def _start_of(self, generator: Generator) -> int:
        if generator.device.type != "npu":
            raise RuntimeError(f"Expected a 'npu' device type for generator but found '{generator.device.type}'")
        state = generator, generator.initial_seed(), generator.get_offset()
        return self._starts.setdefault(generator._cdata, state)[2]

    def _rewind_generators(self) -> None:
        reseeded = False
        for generator, seed, offset in self._starts.values():
            reseeded |= generator.initial_seed() != seed
            self.recording.advances.append((generator, max(0, generator.get_offset() - offset)))
            generator.manual_seed(seed).set_offset(offset)
        if reseeded:
            raise RuntimeError(
                "NPUGeneratorImpl::set_current_seed can be called during stream capture only if new seed is the "
                f"same as the original seed.{error_code_line(NOT_SUPPORTED)}"
            )


class _Printing(TorchFunctionMode):
    """torch hides from dispatch modes the reads with which it prints a tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.__repr__, Tensor.__format__) and args[0].is_npu and args[0].numel():
            refuse_sync("printing a tensor")
        return function(*args, **(kwargs or {}))


def _kernel_to_enter(op: Any) -> Any:
    """The card records kernels, so a composite or a library's operator is recorded as the calls that it makes."""

    def has(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))

    if op.namespace == "c10d" or not torch._C._dispatch_has_kernel(op.name()):
        return None
    is_composite = has(_Key.CompositeImplicitAutograd) and not has(_Key.CPU)
    if op.namespace in ("aten", "npu") and not is_composite:
        return None
    return next(filter(has, (_Key.PrivateUse1, _Key.CompositeExplicitAutograd, _Key.CompositeImplicitAutograd)), None)


def _written(op: Any, arguments: dict[str, Any]) -> Iterator[Tensor]:
    for argument in op._schema.arguments:
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _WRITTEN_UNDECLARED:
            yield from (leaf for leaf in leaves(arguments.get(argument.name)) if isinstance(leaf, Tensor))


def _run_for_shapes(op: Any, arguments: dict[str, Any], written: dict[int, Tensor]) -> Any:
    """Buffers may hold anything during a capture, so a kernel that objects to their values gets harmless ones."""
    try:
        return op(**arguments)
    except (IndexError, RuntimeError) as error:
        if "\ndrynpu: " in str(error):  # one of the card's refusals
            raise

        def harmless(tensor: Tensor) -> Tensor:
            if tensor.is_cpu or id(tensor) in written:
                return tensor
            return torch.full_like(tensor, int(tensor.is_floating_point()))

        with contextlib.suppress(IndexError, RuntimeError):
            return call(op, arguments, Tensor, harmless)
        raise
