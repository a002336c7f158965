"""Which steps are recorded."""

from __future__ import annotations

from enum import Enum

from drynpu.npu.profiler.messages import checked


class ProfilerAction(Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def _count(name: str, value: int, least: int = 0) -> int:
    return checked(name, value, isinstance(value, int) and value >= least, least)


class Schedule:
    """After `skip_first` steps, cycles of `wait`, `warmup` and `active` steps: `repeat` of them, or with 0 for ever.

    Unlike torch's, it takes positional arguments, with `active` second, and corrects a bad count.
    """

    def __init__(
        self, wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
    ) -> None:
        self.wait = _count("wait", wait)
        self.active = _count("active", active, least=1)
        self.warmup = _count("warmup", warmup)
        self.repeat = _count("repeat", repeat)
        self.skip_first = _count("skip_first", skip_first)
        self.skip_first_wait = checked("skip_first_wait", skip_first_wait, isinstance(skip_first_wait, int), 0)

    def __call__(self, step: int) -> ProfilerAction:
        if step < 0:
            raise ValueError(f"Invalid parameter step: {step} is negative.")
        length = self.wait + self.warmup + self.active
        cycle, place = divmod(step - self.skip_first + (self.wait if self.skip_first_wait else 0), length)
        if step < self.skip_first or 0 < self.repeat <= cycle or place < self.wait:
            return ProfilerAction.NONE
        if place < self.wait + self.warmup:
            return ProfilerAction.WARMUP
        return ProfilerAction.RECORD if place < length - 1 else ProfilerAction.RECORD_AND_SAVE
