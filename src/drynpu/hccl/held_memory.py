"""A call's memory, kept until the call ends, whatever the program does to its tensors meanwhile."""

from __future__ import annotations

from drynpu.core.aliases import on_host
from drynpu.hccl.request import Request
from drynpu.state import borrowed, ipc


class HeldMemory:
    """Made under `ipc.sending`, together with the call's host aliases."""

    def __init__(self, request: Request) -> None:
        self._bytes = [borrowed.bytes_of(storage) for storage in {t.untyped_storage() for t in request.tensors}]
        storages = [tensor.untyped_storage() for tensor in request.outputs]
        self._outputs = list(zip(on_host(request.outputs), storages, strict=True))
        self._staged = request.staged

    def deliver(self) -> None:
        """An output that was sent to another process has moved, and its result has to follow."""
        with ipc.sending:
            for output, result in map(on_host, self._staged):
                output.copy_(result)
            for result, storage in self._outputs:
                if borrowed.aliases_of(storage).move == (result.untyped_storage().data_ptr(), storage.data_ptr()):
                    on_host([borrowed.tensor_like(result, storage)])[0].copy_(result)
