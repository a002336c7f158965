"""Turns the operator calls of a capture into steps."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from drynpu import core, enforce
from drynpu.determinism import levels
from drynpu.findings.locate import places
from drynpu.graphs.buffers import Buffers
from drynpu.graphs.host_state import HostState, is_on_host
from drynpu.graphs.steps import Draw, Generator, HostFunction, Recording, Step, call, convert, leaves
from drynpu.rules.older_kernels import why_older
from drynpu.state.devices import synchronize
from drynpu.state.random import _get_generator

_Key = torch._C.DispatchKey
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_WRITTEN_UNDECLARED = ("running_mean", "running_var")
# Each capture draws from a range of offsets of its own, so a position that came from elsewhere shows.
_DRAWS = 2**40
_draw_starts = itertools.count(2**62, _DRAWS)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = Recording()
        self.buffers = Buffers()
        self.host = HostState(self.buffers)
        self._draw_start = next(_draw_starts)
        self._states: dict[int, Generator] = {}  # by id. A generator can exchange its state for another

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.buffers.undo)
            # Inductor's code bypasses the dispatcher, so it would leave no steps.
            for context in (torch.compiler.set_stance("force_eager"), self.host.watching(), self):
                stack.enter_context(context)
            core.native.draw_privately(self._draw_start)
            stack.callback(core.native.draw_privately, 0)
            core.native.set_capturing(True)
            stack.callback(core.native.set_capturing, False)
            self._offset_of(_get_generator())
            yield

    def finish(self) -> None:
        self.host.check_optimizers()
        for generator in self._states.values():
            self.recording.advances.append((generator, self._drawn(self._offset_of(generator))))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass first turns its call into plain ones
        kwargs = kwargs or {}
        values = list(leaves([args, *kwargs.values()]))
        tensors = [value for value in values if isinstance(value, Tensor)]
        devices = [tensor.device for tensor in tensors] + [value for value in values if isinstance(value, torch.device)]
        if not any(device.type == "npu" for device in devices):
            return self._run_on_host(op, args, kwargs, tensors)
        if key := _kernel_to_enter(op):
            with self:
                return op._op_dk(key, *args, **kwargs)
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise NotImplementedError(f"drynpu cannot capture {op} on a sparse tensor.")
        arguments = _by_name(op, args, kwargs)
        if op.namespace == "c10d":
            return self._record_collective(op, arguments)
        return self._record(op, arguments, tensors, next(device for device in devices if device.type == "npu"))

    def describe(self, value: Any) -> Any:
        """The host's values reach a kernel when it is launched, so later changes to them are not seen."""

        def view(tensor: Tensor) -> Any:
            return self.buffers.view(tensor if not tensor.is_cpu or self.buffers.knows(tensor) else tensor.clone())

        return convert(value, Tensor, view)

    def record_host_function(self, function: Callable[[], object]) -> None:
        self._add(HostFunction(function), {}, {}, None, ())

    def _run_on_host(self, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        written = list(filter(is_on_host, _written(op, _by_name(op, args, kwargs))))
        result = op(*args, **kwargs)
        self.host.host_call(op, list(filter(is_on_host, tensors)), written, list(leaves(result)))
        return result

    def _record(self, op: Any, arguments: dict[str, Any], tensors: list[Tensor], device: torch.device) -> Any:
        name = op._schema.name.partition("::")[2]
        if name == "npu_fusion_attention" and arguments.get("keep_prob", 1) < 1 and not arguments.get("seed"):
            raise NotImplementedError(
                "drynpu cannot capture npu_fusion_attention with dropout, which returns its seed as an int: "
                "use npu_fusion_attention_v3."
            )
        overload = op.name().removeprefix("aten::")
        if not core.native.in_kernel() and (why := why_older(overload, arguments, tensors)):
            enforce.refuse("capture-aclop", operator=name, detail=why)
        if is_transfer := name in ("copy_", "_to_copy") and bool(arguments.get("non_blocking")):
            self.buffers.view(arguments.get("src", arguments["self"]))  # read at each replay, even from the host
        written = {} if torch.Tag.inplace_view in op.tags else {id(each): each for each in _written(op, arguments)}
        for tensor in written.values():
            self.buffers.before_writing(tensor)
        described = {key: self.describe(value) for key, value in arguments.items()}
        generator = arguments.get("generator") or _get_generator(device)
        offset = self._offset_of(generator)
        result = _run_for_shapes(op, arguments, written)
        for key, value in arguments.items():
            if any(id(leaf) in written for leaf in leaves(value)):
                described[key] = self.describe(value)  # an out= tensor may have been resized
        filled = [tensor for tensor in (*written.values(), *leaves(result)) if is_on_host(tensor)]
        if (filled or isinstance(result, int | float | complex)) and op.namespace == "aten" and core.native.in_kernel():
            raise NotImplementedError("drynpu cannot capture this operator: its own formula reads values on the host.")
        read = [tensor for tensor in tensors if tensor.is_cpu and id(tensor) not in written]
        self.host.card_call(read, filled, is_transfer or op.namespace != "aten")
        for tensor in read:
            if not self.buffers.knows(tensor):
                self.recording.constants.append((name, places()[0], tensor, repr(tensor.tolist())))
        results = {
            position: self.buffers.view(tensor, is_own=True)
            for position, tensor in enumerate(leaves(result))
            if isinstance(tensor, Tensor) and not self.buffers.knows(tensor)
        }
        if (results or written) and name not in _ALLOCATORS:
            has_drawn = self._offset_of(generator) != offset
            draw = Draw(generator, core.native.state_id(generator), self._drawn(offset)) if has_drawn else None
            self._add(op, described, results, draw, written.values())
        return result

    def _record_collective(self, op: Any, arguments: dict[str, Any]) -> Any:
        """Not run: the other ranks need not be capturing at this moment."""
        from drynpu.hccl import bridge

        if op.name() == "c10d::barrier":
            synchronize()
        outputs = next(iter(arguments.values()))
        written = () if op.name() == "c10d::send" else leaves(outputs)
        self._add(op, {key: self.describe(value) for key, value in arguments.items()}, {}, None, written)
        promise, work = bridge.new_promise(list(leaves(outputs)))
        bridge.complete(promise, None)
        return (None, work, (outputs, work))[len(op._schema.returns)]

    def _add(self, op: Any, arguments: dict[str, Any], results: Any, draw: Any, written: Iterable[Tensor]) -> None:
        changed = {self.buffers.view(tensor).buffer for tensor in written}
        step = Step(op, arguments, results, levels.current_level(), torch.get_default_dtype(), draw, changed)
        self.recording.groups[-1].steps.append(step)

    def _offset_of(self, generator: Generator) -> int:
        if generator.device.type != "npu":
            raise RuntimeError(f"Expected a 'npu' device type for generator but found '{generator.device.type}'")
        if (state := core.native.state_id(generator)) not in self._states:
            self._states[state] = generator.graphsafe_get_state()
        return core.native.reserve_draws(generator, 0)

    def _drawn(self, offset: int) -> int:
        if not 0 <= offset - self._draw_start < _DRAWS:
            cause = "a generator is seeded, or set to a state from outside the capture"
            enforce.refuse("capture-host-state", operator=cause)
        return offset % _DRAWS


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def _kernel_to_enter(op: Any) -> Any:
    """The card records kernels, so a composite or a library's operator is recorded as the calls that it makes."""

    def has(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))

    if op.namespace == "c10d" or not torch._C._dispatch_has_kernel(op.name()):
        return None
    is_composite = has(_Key.CompositeImplicitAutograd) and not has(_Key.CPU)
    if op.namespace in ("aten", "npu", "atb") and not is_composite:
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
