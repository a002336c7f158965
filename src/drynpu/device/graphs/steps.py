"""A graph's recorded calls, and their replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from drynpu.determinism import levels
from drynpu.device.graphs.buffers import Buffer, Memory, View

Generator = Any  # a torch.Generator. Several Python objects can stand for one, and its `_cdata` tells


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
    # The generator that it draws from, and how far that had moved since the capture began.
    draw: tuple[Generator, int] | None = None

    def buffers(self) -> Iterator[Buffer]:
        views = leaves([*self.arguments.values(), *self.results.values()])
        return (view.buffer for view in views if isinstance(view, View))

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
    advances: list[tuple[Generator, int]] = field(default_factory=list)  # how far a replay moves each generator

    @property
    def steps(self) -> list[Step]:
        return [step for group in self.groups for step in group.steps]

    def replay(self) -> None:
        starts = {generator._cdata: generator.get_offset() for generator, _ in self.advances}
        default_dtype = torch.get_default_dtype()
        try:
            with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
                _run(self.steps, starts)
        finally:
            torch.set_default_dtype(default_dtype)
            for generator, advance in self.advances:
                generator.set_offset(starts[generator._cdata] + advance)


def _run(steps: Sequence[Step], starts: dict[int, int]) -> None:
    last_use = {buffer: step for step in steps for buffer in step.buffers()}
    memory = Memory()
    pending: list[Any] = []
    for step in steps:
        is_collective = step.op.namespace == "c10d"
        if not is_collective:  # a send and its recv have to be in flight together
            _wait(pending)
            pending.clear()
        if step.draw and (generator := step.draw[0])._cdata in starts:
            generator.set_offset(starts[generator._cdata] + step.draw[1])
        if is_collective:
            pending.append(step.run(memory)[-1])
        else:
            step.run(memory)
        for buffer in step.buffers():
            if last_use[buffer] is step:
                memory.release(buffer)
    _wait(pending)


def _wait(works: Iterable[Any]) -> None:
    for work in filter(lambda work: work is not None, works):
        torch._C._distributed_c10d.Work.unbox(work).wait()
