"""Records the API's calls while other code runs, and replays those that take tensors on copies.

The same code runs in a process with the device and in one without, so the parent can pair the calls.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from drynpu.consistency.worker import errors
from drynpu.consistency.worker.facts import devices_in, observe, tensors_in
from drynpu.consistency.worker.faults import spoiled
from drynpu.consistency.worker.forking import Emit
from drynpu.consistency.worker.literals import source_of
from drynpu.consistency.worker.moving import moved
from drynpu.consistency.worker.snippets import device_questions, draws, unsettle
from drynpu.consistency.worker.subject import Subject

_FIRST_CALLS, _MAX_RECORDED, _MAX_SEEN = 3, 8, 400
_MAX_BYTES = 2**26


class _Enough(BaseException):
    """Ends a test that has shown what it will."""


class Watch:
    def __init__(self, subject: Subject, task: dict[str, Any], emit: Emit, case: str, is_native: bool = False) -> None:
        """`is_native`: the code puts its own tensors on the device, and all its calls are to be compared."""
        self._subject, self._emit, self._case, self._is_native = subject, emit, case, is_native
        self._device, self._variation = task["device"], task.get("variation", 0)
        self._busy = threading.Lock()
        self._kinds: set[tuple[Any, ...]] = set()
        self.seen = self._recorded = 0
        self.raised: BaseException | None = None  # the last that came out of the API

    def run(self, code: Callable[[], object]) -> BaseException | None:
        """Gives what the code raised."""
        random.seed(0)
        torch.manual_seed(0)
        if self._variation:
            unsettle(self._variation, self._device)
        try:
            with self._subject.intercepted(self._around):
                code()
        except BaseException as error:
            return error
        return None

    def _around(self, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch._C._is_tracing() or not self._busy.acquire(blocking=False):
            return real(*args, **kwargs)
        try:
            self.seen += 1
            is_full = self._recorded >= _MAX_RECORDED * (8 if self._is_native else 1) or self.seen > _MAX_SEEN
            if is_full and not self._is_native:
                raise _Enough
            kind = (*kwargs, *(_kind_of(value) for value in [*args, *kwargs.values()]))
            if is_full or not (self._is_native or self.seen <= _FIRST_CALLS or kind not in self._kinds):
                return real(*args, **kwargs)
            self._kinds.add(kind)
            self._recorded += 1
            return self._record(real, args, kwargs)
        except Exception as error:
            self.raised = error
            raise
        finally:
            self._busy.release()

    def _record(self, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[1:] if self._subject.kind == "class" else args
        sources = {"args": [*map(source_of, given)], "kwargs": {k: source_of(v) for k, v in kwargs.items()}}
        copies = self._copies(args, kwargs)
        state = torch.default_generator.get_state()
        traces, outcome = {}, self._traced(real, args, kwargs)
        traces["as called"] = outcome.trace
        after = torch.default_generator.get_state()
        for name, (copied_args, copied_kwargs) in copies.items():
            if name != "mixed" or "moved" not in traces or traces["moved"]["raised"]:
                torch.default_generator.set_state(state)
                traces[name] = self._traced(real, copied_args, copied_kwargs, is_a_copy=True).trace
        torch.default_generator.set_state(after)
        self._emit("call", case=self._case, number=self.seen, traces=traces, sources=sources)
        if outcome.error:
            raise outcome.error
        return outcome.result

    def _copies(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Some integers have to stay on the host, as a packed sequence's sizes do, so `mixed` leaves them there."""
        tensors = tensors_in([args, kwargs])
        wanted = {"copied": ("cpu", True)}
        if self._device != "cpu":
            wanted |= {"moved": (self._device, True), "mixed": (self._device, False)}
        if self._variation:
            wanted |= {"control": ("meta", False)}
        copies = {}
        for name, (device, integers_too) in wanted.items() if tensors else ():
            with contextlib.suppress(Exception):  # such as a lock among the arguments
                if sum(one.nbytes() if torch.is_storage(one) else one.numel() for one in tensors) < _MAX_BYTES:
                    copies[name] = moved((args, kwargs), device, integers_too)
        return copies

    def _traced(
        self, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_a_copy: bool = False
    ) -> _Outcome:
        inputs = _named(args, kwargs)
        outcome = _Outcome([{"facts": observe(inputs, 60), "devices": devices_in(inputs)}])
        try:
            with draws() as drew, device_questions(self._subject, bool(self._variation)) as asked:
                outcome.result = real(*args, **kwargs)
                is_lazy = isinstance(outcome.result, Iterator) and not isinstance(outcome.result, torch.Tensor)
                shown = list(itertools.islice(outcome.result, 20)) if is_lazy and is_a_copy else outcome.result
        except Exception as error:
            outcome.error, outcome.trace["raised"] = error, errors.described(error)
            return outcome
        shown = args[0] if self._subject.initialises else shown
        facts = observe(inputs, 60) | observe({"result": shown})
        outcome.trace["snapshots"].append(
            {"facts": facts, "devices": devices_in(shown), "drew": drew, "asked": asked[:1]}
        )
        # What a generator, a context manager or a function will do cannot be seen from here.
        if not (inspect.isroutine(shown) or isinstance(shown, Iterator | contextlib._GeneratorContextManager)):
            outcome.trace["spoiled"] = observe({"result": spoiled(shown)})
        return outcome


class _Outcome:
    def __init__(self, snapshots: list[dict[str, Any]]) -> None:
        self.trace: dict[str, Any] = {"snapshots": snapshots, "raised": None}
        self.result: Any = None
        self.error: Exception | None = None


def _kind_of(value: Any) -> Any:
    if type(value) in (bool, torch.dtype):
        return value
    return torch._C.TensorBase.dtype.__get__(value) if type(value) is torch.Tensor else type(value)  # type: ignore[attr-defined]


def _named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By position, since a fault may stand in front of the API in one process, and hide its parameters' names."""
    return {**{f"args[{n}]": value for n, value in enumerate(args)}, **{f"kwargs.{k}": v for k, v in kwargs.items()}}
