"""The members that `ProcessGroupHCCL` has beyond torch's `Backend`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch._C._distributed_c10d import ReduceScatterOptions, Work

from drynpu.hccl.group import Group
from drynpu.hccl.options import Options
from drynpu.hccl.request import OP_NAMES, Request


class Members:
    def __init__(self, group: Group) -> None:
        self._group = group

    @property
    def options(self) -> Options:
        return self._group.options

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """The card makes its communicator at the first call, or here."""
        if rankid < 0:
            raise RuntimeError(f"Invalid rank {rankid}")
        return self._group.name if init_comm or self._group.communicator.card is not None else ""

    def _set_hccl_comm_name(self, name: str) -> None:
        if not 0 < len(name) < 128:
            raise RuntimeError(f"The length of the name has to be from 1 to 127, and is {len(name)}.")
        self._group.name = name

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self._group.extra_time += timeout

    def abort_hccl_comm(self, reason: str) -> None:
        """Drops pending calls and connects anew, together with the other ranks."""
        self._group.communicator.abort()
        self._group.communicator.connect()

    def batch_isend_irecv(
        self, op_type: Sequence[str], tensors: Sequence[Tensor], remote_rank_list: Sequence[int]
    ) -> Work:
        group = self._group
        requests = []
        for kind, tensor, peer in zip(op_type, tensors, remote_rank_list, strict=True):
            if kind not in ("isend", "irecv"):
                raise ValueError(f"batch_isend_irecv takes 'isend' and 'irecv', not {kind!r}.")
            outputs, inputs = ([], [tensor]) if kind == "isend" else ([tensor], [])
            requests.append(Request(kind[1:], group.rank, group.size, outputs, inputs, peer))
        group.start_coalescing()
        for request in requests:
            group.start(request)
        return Work.unbox(group.end_coalescing())

    def all_gather_into_tensor_uneven(
        self, output: Tensor, input: Tensor, output_split_sizes: Sequence[int] = (), opts: Any = None
    ) -> Work:
        return self._start("all_gather_into_tensor_uneven", output, input, opts, output_splits=output_split_sizes)

    def reduce_scatter_tensor_uneven(
        self, output: Tensor, input: Tensor, input_split_sizes: Sequence[int] = (), opts: Any = None
    ) -> Work:
        op: Any = (opts or ReduceScatterOptions()).reduceOp
        # Pickling is the one way in which Python can read the factor.
        factor = float(op.__getstate__()[1]) if OP_NAMES[int(op.op)] == "PREMUL_SUM" else None
        details = {"input_splits": input_split_sizes, "op": OP_NAMES[int(op.op)], "factor": factor}
        return self._start("reduce_scatter_tensor_uneven", output, input, opts, **details)

    def _start(self, name: str, output: Tensor, tensor: Tensor, opts: Any, **details: Any) -> Work:
        request = Request(name, self._group.rank, self._group.size, [output], [tensor], **details)
        timeout = opts.timeout if opts and opts.timeout > timedelta(0) else None
        return Work.unbox(self._group.start(request, timeout))
