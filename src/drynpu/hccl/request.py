"""One rank's call, as torch hands it over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from torch import Tensor
from torch._C._distributed_c10d import ReduceOp

OP_NAMES = {int(op): name for name, op in ReduceOp.RedOpType.__members__.items()}  # type: ignore[call-overload]
_LISTED = 8  # a longer list of tensors is cut short in messages


@dataclass
class Request:
    name: str
    rank: int
    size: int
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()
    peer: int = -1  # the root, for a collective that has one
    tag: int = 0
    output_splits: Sequence[int] = ()
    input_splits: Sequence[int] = ()
    op: str = ""
    factor: float | None = None  # PREMUL_SUM's
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # outputs, each with the copy that stands in

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]

    @property
    def is_message(self) -> bool:
        return self.name in ("send", "recv")

    def stage(self, tensor: Tensor) -> None:
        """The call goes ahead on a contiguous copy of a tensor that the card refuses."""
        copy = tensor.contiguous()
        if any(output is tensor for output in self.outputs):
            self.staged.append((tensor, copy))
        self.inputs, self.outputs = ([copy if t is tensor else t for t in each] for each in (self.inputs, self.outputs))

    def __str__(self) -> str:
        """As in `reduce(float32[2, 3], op=SUM, dst=0)`."""
        inputs, outputs = _describe(self.inputs), _describe(self.outputs)
        words = [inputs or outputs] if inputs == outputs or not (inputs and outputs) else [f"{inputs} -> {outputs}"]
        named = {"input_splits": list(self.input_splits), "output_splits": list(self.output_splits), "op": self.op}
        words += [f"{name}={value}" for name, value in named.items() if value]
        if self.peer >= 0:
            words.append(f"{'dst' if self.name in ('send', 'reduce', 'gather') else 'src'}={self.peer}")
        if self.tag:
            words.append(f"tag={self.tag}")
        return f"{self.name}({', '.join(words)})"


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _describe(tensors: Sequence[Tensor]) -> str:
    runs = [(text, len(list(run))) for text, run in groupby(f"{dtype_name(t)}{list(t.shape)}" for t in tensors)]
    words = [text if count == 1 else f"{count} x {text}" for text, count in runs[:_LISTED]]
    return ", ".join(words) + (f", ... ({len(tensors)} tensors)" if len(runs) > _LISTED else "")
