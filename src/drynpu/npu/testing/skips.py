"""Decorators that skip a test on the wrong machine. They look when the test runs, so importing starts no device."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch

from drynpu.npu.cann import _is_gte_cann_version
from drynpu.state.devices import device_count
from drynpu.state.properties import get_device_name

Test = Callable[..., Any]


class _Skip:
    def reason(self) -> str | None:
        raise NotImplementedError

    def __call__(self, fn: Test) -> Test:
        @wraps(fn)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if reason := self.reason():
                raise unittest.SkipTest(reason)
            return fn(*args, **kwargs)

        return checked


class SupportedDevices(_Skip):
    def __init__(self, supported_devices: Collection[str]) -> None:
        self.supported_devices = supported_devices

    def reason(self) -> str | None:
        name = get_device_name(0)
        family = name[: len("Ascend910_93" if "_" in name else "Ascend910B")]
        return None if family in self.supported_devices else f"needs one of {self.supported_devices}, not {family}"


class SkipIfNotGteCANNVersion(_Skip):
    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def reason(self) -> str | None:
        recent = _is_gte_cann_version(self.base_version, self.module)
        return None if recent else f"needs {self.module} {self.base_version} or newer"


class SkipIfNoLapack(_Skip):
    def reason(self) -> str | None:
        return None if torch._C.has_lapack else "needs a torch built with LAPACK"


class skipIfUnsupportMultiNPU(_Skip):
    def __init__(self, npu_number_needed: int) -> None:
        self.cards = npu_number_needed

    def reason(self) -> str | None:
        return None if device_count() >= self.cards else f"needs {self.cards} cards"
