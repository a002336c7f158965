"""A graph's recorded calls, and their replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from drynpu import core, enforce
from drynpu.determinism import levels
from drynpu.findings.locate import Place
from drynpu.graphs.buffers import Buffer, Memory, View

Generator = Any  # a torch.Generator


class Draw(NamedTuple):
    generator: Generator
    state: int  # the id of the state that it had then
    offset: int  # how far that had moved since the capture began


_MESSAGES = ("c10d::send", "c10d::recv_")


def leaves(value: Any) -> Iterator[Any]:
    """Of an operator's arguments or results, which nest only in lists and tuples."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def convert(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [convert(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value


def call(op: Any, arguments: dict[str, Any], kind: type, change: Callable[[Any], Any]) -> Any:
    return op(**{name: convert(value, kind, change) for name, value in arguments.items()})


@dataclass
class HostFunction:
    """Python that the program asked to have run at each replay. It stands where an operator would."""

    function: Callable[[], object]
    namespace = "host"

    def name(self) -> str:
        return "host function"

    def __call__(self) -> None:
        self.function()


@dataclass(eq=False)
class Step:
    op: Any
    arguments: dict[str, Any]  # with a View for each tensor
    results: dict[int, View]  # the new tensors, by position among the leaves
    level: int
    default_dtype: torch.dtype
    draw: Draw | None
    written: set[Buffer]

    def buffers(self) -> Iterator[Buffer]:
        views = leaves([*self.arguments.values(), *self.results.values()])
        return (view.buffer for view in views if isinstance(view, View))

    def follows(self, earlier: Step) -> bool:
        """Whether it needs an earlier collective to have ended."""
        if isinstance(self.op, HostFunction):
            return True
        if all(step.op.name() in _MESSAGES for step in (self, earlier)):  # parts of one tensor, as in a halo exchange
            return False
        return not (earlier.written.isdisjoint(self.buffers()) and self.written.isdisjoint(earlier.buffers()))

    def run(self, memory: Memory) -> list[Any]:
        if self.default_dtype != torch.get_default_dtype():  # which gives a factory or a promotion its dtype
            torch.set_default_dtype(self.default_dtype)
        with levels.at_level(self.level):
            results = list(leaves(call(self.op, self.arguments, View, memory.tensor)))
        for position, view in self.results.items():
            if (shape := results[position].shape) != view.geometry[1]:
                raise RuntimeError(
                    f"{self.op} gives the shape {list(shape)}, but gave {list(view.geometry[1])} when it was captured. "
                    "A graph's shapes are fixed."
                )
            memory.store(view, results[position])
        return results


@dataclass(eq=False)
class TaskGroup:
    """A run of steps that can be replaced after the capture."""

    steps: list[Step] = field(default_factory=list)


@dataclass
class Recording:
    groups: list[TaskGroup] = field(default_factory=lambda: [TaskGroup()])
    advances: list[tuple[Generator, int]] = field(default_factory=list)  # how far a replay moves each state
    # Host tensors that kernels took by value: the operator, its line, the tensor, and that value.
    constants: list[tuple[str, Place, torch.Tensor, str]] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [step for group in self.groups for step in group.steps]

    def replay(self) -> None:
        default_dtype = torch.get_default_dtype()
        try:
            starts = {
                core.native.state_id(state): (state.initial_seed(), core.native.reserve_draws(state, count))
                for state, count in self.advances
            }
            with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
                for name, place, tensor, captured in self.constants:
                    if repr(tensor.tolist()) != captured:
                        enforce.refusal("capture-host-constant", place=place, operator=name)
                _run(self.steps, starts)
        finally:
            core.native.draw_privately(0)
            if torch.get_default_dtype() != default_dtype:
                torch.set_default_dtype(default_dtype)


def _run(steps: Sequence[Step], starts: dict[int, tuple[int, int]]) -> None:
    last_use = {buffer: step for step in steps for buffer in step.buffers()}
    memory = Memory()
    pending: dict[Step, Any] = {}
    for step in steps:
        # Only those that it depends on: a send and its recv have to be in flight together.
        _wait([pending.pop(earlier) for earlier in list(pending) if step.follows(earlier)])
        if (draw := step.draw) and draw.state in starts:
            seed, start = starts[draw.state]
            core.native.reserve_draws(draw.generator, 0)  # so that only this thread's copy is set
            draw.generator.manual_seed(seed).set_offset(start + draw.offset)
        if step.op.namespace == "c10d":
            pending[step] = step.run(memory)[-1]
        else:
            step.run(memory)
        for buffer in step.buffers():
            if last_use[buffer] is step:
                memory.release(buffer)
    _wait(pending.values())


def _wait(works: Iterable[Any]) -> None:
    for work in filter(lambda work: work is not None, works):
        torch._C._distributed_c10d.Work.unbox(work).wait()
