"""Compares an operator on the device with the CPU, on the sample inputs of PyTorch's OpInfo database."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
import unittest
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from drynpu.consistency.worker.literals import source_of
from drynpu.consistency.worker.loading import Case, provide_expecttest
from drynpu.consistency.worker.moving import moved

_MAX_SAMPLES = 24
# A card rounds otherwise than a CPU, so these are looser than torch.testing's.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-3
_TABLE = "torch.testing._internal.common_methods_invocations"
_USUAL_DTYPES = (torch.float32, torch.int64, torch.bool, torch.complex64)
_OTHER_DTYPES = ("float16", "bfloat16", "int64", "bool")


def cases_of_operator(job: dict[str, Any], device: str) -> dict[str, Case]:
    provide_expecttest()
    try:
        op_db = importlib.import_module(_TABLE).op_db
    except ImportError as error:
        raise unittest.SkipTest(f"OpInfo needs the {error.name} package, which this Python lacks") from None
    cases: dict[str, Case] = {}
    for op in op_db:
        if (function := _variant(op, job["test"])) is None:
            continue
        on_cpu = op.supported_dtypes("cpu")
        usual = [dtype for dtype in _USUAL_DTYPES if dtype in on_cpu][:1]
        # The others are held to the CPU's result only where the vendor promises them.
        promised = [getattr(torch, name) for name in _OTHER_DTYPES if name in job["dtypes"]]
        for dtype in dict.fromkeys(usual + [dtype for dtype in promised if dtype in on_cpu]):
            name = f"{op.full_name}[{str(dtype).removeprefix('torch.')}]"
            in_place = job["test"].endswith("_") and not job["test"].endswith("__")
            cases[name] = partial(_compare, op, function, dtype, device, in_place)
    if not cases:
        raise unittest.SkipTest("this torch's OpInfo has no entry for it that runs on the CPU")
    return cases


def sample_sources(api: str) -> list[dict[str, Any]]:
    """The arguments of OpInfo's samples, and of its calls that must fail, as source."""
    found = []
    for op in sys.modules[_TABLE].op_db:
        if _variant(op, api):
            dtype = next((one for one in _USUAL_DTYPES if one in op.supported_dtypes("cpu")), None)
            samples: list[Any] = []
            with contextlib.suppress(Exception):
                torch.manual_seed(0)
                samples += itertools.islice(op.sample_inputs("cpu", dtype), _MAX_SAMPLES)
                samples += [error.sample_input for error in itertools.islice(op.error_inputs("cpu"), 4)]
            for sample in samples:
                kwargs = {name: source_of(value) for name, value in sample.kwargs.items()}
                found.append({"args": [*map(source_of, [sample.input, *sample.args])], "kwargs": kwargs})
    return found


def _variant(op: Any, api: str) -> Callable[..., Any] | None:
    for form in (op, *op.aliases):
        if api == f"torch.{form.name}":
            return form.op  # type: ignore[no-any-return]
        if api == f"torch.Tensor.{form.name}":
            return form.method_variant or (form.op if hasattr(torch.Tensor, form.name) else None)
        if api == f"torch.Tensor.{form.name}_":
            return form.inplace_variant  # type: ignore[no-any-return]
    return None


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _arguments(op: Any, sample: Any, device: str) -> Any:
    def placed(value: Any) -> Any:
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    first, args, kwargs = tree_map(placed, moved((sample.input, sample.args, sample.kwargs), device))
    return first, sample.args if op.name == "tensor_split" else args, kwargs  # its indices stay on the host


def _evaluate(function: Callable[..., Any], arguments: Any) -> list[Any]:
    """The results, then the gradients."""
    first, args, kwargs = arguments
    torch.manual_seed(0)
    results = tree_leaves(function(first, *args, **kwargs))
    inputs = [leaf for leaf in _tensors([first, args, kwargs]) if leaf.requires_grad]
    outputs = [leaf for leaf in _tensors(results) if leaf.requires_grad and leaf.layout == torch.strided]
    if inputs and outputs:
        outputs = [x.abs() if x.is_complex() else x for x in outputs]  # an eigenvector's phase has no gradient
        results += torch.autograd.grad(outputs, inputs, [torch.ones_like(x) for x in outputs], allow_unused=True)
    return [leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else leaf for leaf in results]


class _RandomnessWatch(TorchDispatchMode):
    """OpInfo wraps random operators so as to reseed them, and does not mark them."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, torch.get_rng_state())
        return result


def _compare(op: Any, function: Callable[..., Any], dtype: torch.dtype, device: str, in_place: bool) -> str:
    differentiable = dtype == torch.float32 and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    compared = with_values = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples = op.sample_inputs("cpu", dtype, requires_grad=differentiable and not in_place)
        for sample in list(itertools.islice(samples, _MAX_SAMPLES)):
            try:
                expected = _evaluate(function, _arguments(op, sample, "cpu"))
            except Exception:  # such as a sample that broadcasts, for the in-place form
                continue
            try:
                arguments = _arguments(op, sample, device)
            except Exception as error:
                raise unittest.SkipTest(f"its samples cannot be put on the {device}: {error}") from None
            compared += 1
            try:
                with_values += _assert_same(op, _evaluate(function, arguments), expected, dtype, function, sample)
            except Exception as error:
                kind = AssertionError if isinstance(error, AssertionError) else RuntimeError
                raise kind(f"with {sample.summary()}\n{type(error).__name__}: {error}") from None
    if not compared:
        raise unittest.SkipTest("none of OpInfo's samples runs on the CPU in this form")
    return "" if with_values else "only shapes and dtypes were compared, since its values are random or not set"


def _assert_same(
    op: Any, actual: list[Any], expected: list[Any], dtype: torch.dtype, function: Callable[..., Any], sample: Any
) -> bool:
    """Says whether values were compared."""
    forms = [[(tuple(x.shape), x.dtype) for x in _tensors(results)] for results in (actual, expected)]
    if forms[0] != forms[1]:
        raise AssertionError(f"shapes and dtypes are {forms[0]}, and on the CPU {forms[1]}")
    if (
        getattr(op, "has_nondeterministic_output", False)
        or "empty" in op.name.split("_")
        or op.name.startswith("resize_")
    ):
        return False  # uninitialised memory
    tolerance = _TOLERANCES.get(dtype, _TOLERANCE)
    try:
        for one, other in zip(actual, expected, strict=True):
            if isinstance(other, torch.Tensor | float | complex):
                allowed = tolerance if not isinstance(other, torch.Tensor) or _is_rounded(other.dtype) else 0
                torch.testing.assert_close(one, other, equal_nan=True, rtol=allowed, atol=allowed)
            elif one != other:
                raise AssertionError(f"{one!r} is not the CPU's {other!r}")
    except AssertionError:
        with _RandomnessWatch() as watch:  # type: ignore[no-untyped-call]
            _evaluate(function, _arguments(op, sample, "cpu"))
        if not watch.drew:
            raise
        return False
    return True


def _is_rounded(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
