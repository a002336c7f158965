"""The vendor's TestCase. Its comparisons are neither looser nor stricter than the vendor's, and say what differs."""

from __future__ import annotations

import math
import os
import random
import unittest
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drynpu.npu.testing.inputs import is_iterable, set_npu_device

_COMPARABLE = {"bool", "uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64"}


def run_tests() -> None:
    unittest.main()


def _beyond_tolerance(x: Any, y: Any, tolerance: float) -> str | None:
    """Arrays differ if more than a `tolerance` share misses it absolutely, and also more than that relatively."""
    if (np.isnan(x) != np.isnan(y)).any():
        return "NaN in different places"
    with np.errstate(all="ignore"):
        error = np.where(np.isnan(x), 0, np.abs(y - x))
        relative = error / (np.maximum(np.abs(x), np.abs(y)) + (6e-8 if x.dtype == np.float16 else 1e-9))
    misses = min(np.count_nonzero(~(measure <= tolerance)) for measure in (error, relative))
    if misses > x.size * tolerance:
        return f"{misses} of {x.size} elements differ by more than {tolerance}, and the worst by {error.max()}"
    return None


def _are_identical_arrays(x: object, y: object) -> bool:
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.dtype.kind in "biuf"):
        return False
    return bool(np.array_equal(x, y) and np.isfinite(x).all())


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest", methodName: str | None = None) -> None:
        super().__init__(methodName or method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", 666))
        torch.manual_seed(seed)
        random.seed(seed)

    def _check(self, holds: object, problem: str, message: object) -> None:
        if not holds:
            self.fail(f"{problem} : {message}" if message else problem)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(pair[0], pair[1], prec, prec16, auto_trans_dtype, message)
            return
        if isinstance(x, Tensor) and isinstance(y, Sequence):
            y = torch.as_tensor(y, dtype=x.dtype)
        elif isinstance(x, Sequence) and isinstance(y, Tensor):
            x = torch.as_tensor(x, dtype=y.dtype)
        x, y = (value.detach().cpu() if isinstance(value, Tensor) else value for value in (x, y))
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            x = x.to(y.dtype) if auto_trans_dtype else x
            self._check(x.dtype == y.dtype, f"dtype error: {x.dtype} and {y.dtype}", message)
            if x.dtype in (torch.int8, torch.float16, torch.bfloat16) and torch.equal(x, y):
                return  # a cache of gigabytes would not fit once widened
            if x.dtype == torch.bfloat16:
                self._check(x.shape == y.shape, f"shape error: {x.shape} and {y.shape}", message)
                self._check(torch.allclose(x, y, prec16, prec16), f"result error: not within {prec16}", message)
                return
        x, y = np.asarray(x), np.asarray(y)
        self._check(x.shape == y.shape, f"shape error: {x.shape} and {y.shape}", message)
        self._check(x.dtype == y.dtype, f"dtype error: {x.dtype} and {y.dtype}", message)
        self._check(x.dtype.name in _COMPARABLE, f"required dtype in {sorted(_COMPARABLE)}, not {x.dtype}", message)
        if x.dtype == bool:
            problem = None if np.array_equal(x, y) else "the masks differ"
        else:
            problem = _beyond_tolerance(x, y, prec16 if x.dtype == np.float16 else prec)
        self._check(problem is None, f"result error: {problem}", message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: Any = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers and tensors, also inside containers, are equal if they are within `prec` of each other."""
        prec, message = self._tolerance(prec, message)
        if _are_identical_arrays(x, y):  # number by number, a large one takes minutes
            return
        if isinstance(x, Number | np.bool_) or isinstance(y, Number | np.bool_):
            self._assert_numbers_close(x, y, prec, message, allow_inf)
        elif isinstance(x, Tensor) and isinstance(y, Tensor):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                super().assertEqual(x.dtype, y.dtype, message)
            self._assert_tensors_close(x, y, prec, message, allow_inf)
        elif isinstance(x, dict) and isinstance(y, dict):
            keys = list if isinstance(x, OrderedDict) and isinstance(y, OrderedDict) else set
            super().assertEqual(keys(x), keys(y), message)
            self.assertEqual(list(x.values()), [y[key] for key in x], prec, message, allow_inf, exact_dtype)
        elif all(is_iterable(value) for value in (x, y)) and not all(isinstance(v, str | bytes | set) for v in (x, y)):
            super().assertEqual(len(x), len(y), message)
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, prec, message, allow_inf, exact_dtype)
        else:
            super().assertEqual(x, y, message)

    def _tolerance(self, prec: Any, message: Any) -> tuple[Any, Any]:
        if isinstance(prec, str) and not message:
            prec, message = None, prec
        return self.precision if prec is None else prec, message

    def _assert_numbers_close(self, x: Any, y: Any, prec: float, message: Any, allow_inf: bool | None) -> None:
        x, y = (value.item() if isinstance(value, Tensor | np.generic) else value for value in (x, y))
        if math.inf in (abs(x), abs(y)):
            self._check(allow_inf, f"Expected finite numeric values, but got {x} and {y}", message)
            super().assertEqual(x, y, message)
        else:
            self._check(abs(x - y) <= prec, f"{x} and {y} differ by more than {prec}", message)

    def _assert_tensors_close(self, x: Tensor, y: Tensor, prec: float, message: Any, allow_inf: bool | None) -> None:
        super().assertEqual((x.shape, x.is_sparse, x.is_quantized), (y.shape, y.is_sparse, y.is_quantized), message)
        if x.numel() == 0:
            return
        if x.is_quantized:
            self.assertEqual([x.dtype, x.int_repr().int()], [y.dtype, y.int_repr().int()], prec, message)
            x, y = x.dequantize(), y.dequantize()
        widened = x.is_cpu and x.dtype in (torch.float16, torch.bfloat16)
        x, y = (tensor.detach().cpu().to_dense() for tensor in (x, y))
        y = y.to(torch.float32 if widened else x.dtype)
        wide = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else torch.int64
        x, y = x.to(wide), y.to(wide)
        self._check(torch.equal(x.isnan(), y.isnan()), "NaN in different places", message)
        ignored = x.isnan()
        if allow_inf:
            self._check(torch.equal(x.isinf(), y.isinf()), "inf in different places", message)
            ignored |= x.isinf()
        worst = (x - y).abs().masked_fill_(ignored, 0).max().item()
        self._check(worst <= prec, f"tensors differ by {worst}, more than {prec}", message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: Any = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: Any = "") -> None:
        prec, message = self._tolerance(prec, message)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            with self.assertRaises(self.failureException, msg=message or f"the tensors are within {prec}"):
                self._assert_tensors_close(x, y, prec, message, allow_inf=True)
        else:
            super().assertNotEqual(x, y, message)

    def assertTensorsSlowEqual(self, x: Tensor, y: Tensor, prec: float | None = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self._check(any(item is obj for item in iterable), "object not found in iterable", None)

    def assertWarns(self, call_fn: Callable[[], object], msg: str = "") -> None:  # type: ignore[override]
        with _recorded_warnings() as caught:
            call_fn()
        self._check(caught, "no warning was given", msg)

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        with _recorded_warnings() as caught:
            call_fn()
        self._check(not caught, f"unexpected warnings: {[str(warning.message) for warning in caught]}", msg)

    @contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        with _recorded_warnings() as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        self._check(not caught, f"unexpected warnings: {[str(warning.message) for warning in caught]}", None)


@contextmanager
def _recorded_warnings() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
