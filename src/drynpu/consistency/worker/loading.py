"""Turns a test's name in the source into the cases that it becomes: one for each device, dtype or parameter."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
import unittest
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Case = Callable[[], "str | None"]  # returns, perhaps with a remark, if it passes, and raises SkipTest or the failure
_MAX_VARIANTS = 12
_DEVICE_SUFFIXES = {"npu": ("NPU", "PRIVATEUSE1"), "cpu": ("CPU",)}


def provide_expecttest() -> None:
    """PyTorch's test helpers import expecttest, which few environments have and few tests need."""
    if "expecttest" in sys.modules or importlib.util.find_spec("expecttest"):
        return

    def skip(self: unittest.TestCase, *args: object, **kwargs: object) -> None:
        self.skipTest("it needs the expecttest package")

    needing = ["assertExpectedInline", "assertExpectedRaisesInline", "assertMultiLineEqualMaybeCppStack"]
    stand_in = sys.modules["expecttest"] = ModuleType("expecttest")
    vars(stand_in).update(ACCEPT=False, TestCase=type("TestCase", (unittest.TestCase,), dict.fromkeys(needing, skip)))


@cache
def _do_without_test_libraries() -> None:
    """Whole classes of PyTorch's tests load a library that only a source build has, and that few of them use."""
    load: Any = torch.ops.load_library

    def load_library(path: str) -> None:
        if not re.search(r"(_test|_backend|_compiler)\.(so|dylib)$", str(path)) or Path(path).exists():
            load(path)

    torch.ops.load_library = load_library  # type: ignore[method-assign]


@cache
def _import(file: str, suite: str) -> ModuleType:
    provide_expecttest()
    _do_without_test_libraries()
    path = top = Path(file)
    while (top.parent / "__init__.py").exists() and top.parent != top:
        top = top.parent
    sys.argv = [file]
    sys.path[:0] = [str(path.parent), suite]
    sys.path += [str(top.parent), str(Path(suite).parent)]
    is_importable = top != path and all(part.isidentifier() for part in path.relative_to(top.parent).parent.parts)
    if is_importable and re.search(rb"^\s*from \.", path.read_bytes(), re.MULTILINE):
        return importlib.import_module(".".join(path.relative_to(top.parent).with_suffix("").parts))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _torch_npu_assumed(is_on: bool) -> Iterator[None]:
    """A contributor's test imports torch_npu as a matter of course, and may well run on the CPU without it."""
    is_missing = is_on and "torch_npu" not in sys.modules
    if is_missing:
        sys.modules["torch_npu"] = ModuleType("torch_npu")
    try:
        yield
    finally:
        if is_missing:
            del sys.modules["torch_npu"]


def cases_of_test(job: dict[str, Any], device: str, in_one_process: bool = False) -> dict[str, Case]:
    """By names that leave the device out, so that a case on the npu can be paired with that on the CPU."""
    owner, _, test = job["test"].rpartition(".")
    try:
        with _torch_npu_assumed(job.get("kind") == "own"):
            module = _import(job["file"], job["suite"])
    except BaseException as error:
        if type(error).__name__ == "Skipped":  # pytest.importorskip
            raise unittest.SkipTest(str(error)) from None
        raise
    classes = [
        cls for cls in vars(module).values() if inspect.isclass(cls) and issubclass(cls, unittest.TestCase) and owner
    ]
    for suffixes in (_DEVICE_SUFFIXES[device], ("CPU",), ("",)):
        if chosen := [cls for cls in classes if cls.__name__ in [owner + suffix for suffix in suffixes]]:
            break
    if not chosen and not owner.startswith("Test"):  # a mixin
        chosen = [cls for cls in classes if owner in [base.__name__ for base in cls.__mro__]]
    if in_one_process and any(hasattr(cls, "_start_processes") for cls in chosen):
        raise unittest.SkipTest("it runs in other processes, which cannot be watched")
    cases: dict[str, Case] = {}
    for cls in chosen:
        methods = [name for name in dir(cls) if name.startswith(test)]
        made_from_it = [name for name in methods if test in (name, getattr(getattr(cls, name), "__name__", ""))]
        for name in made_from_it or [name for name in methods if re.match(rf"{test}_\d", name)]:
            variant = re.sub(r"_(npu|cpu|privateuse1)(?=_|$)", "", name.removeprefix(test))
            prefix = owner if cls.__name__.startswith(owner) else cls.__name__
            cases[f"{prefix}.{test}{variant}"] = partial(_run_unittest, cls, name)
    if cases:
        return dict(list(cases.items())[:_MAX_VARIANTS])
    holder = getattr(module, owner, None) if owner else module
    if chosen or not hasattr(holder, test):
        raise unittest.SkipTest(f"the file makes no such test for the {device}")
    if importlib.util.find_spec("pytest"):
        return {job["test"]: partial(_run_pytest, job)}
    function = getattr(holder() if inspect.isclass(holder) else holder, test)
    if inspect.signature(function).parameters:
        raise unittest.SkipTest("it needs pytest, which this Python lacks")
    return {job["test"]: function}


def cases_of_file(file: str, device: str) -> dict[str, Case]:
    folder = str(Path(file).parent)
    module = _import(file, folder)
    cases: dict[str, Case] = {}
    for name, value in list(vars(module).items()):
        job = {"file": file, "suite": folder, "test": name}
        if inspect.isclass(value) and issubclass(value, unittest.TestCase):
            tests = unittest.defaultTestLoader.getTestCaseNames(value)
            cases |= {f"{name}.{test}": partial(_run_unittest, value, test) for test in tests}
        elif inspect.isclass(value) and name.startswith("Test"):
            for test in [test for test in vars(value) if test.startswith("test")]:
                cases |= cases_of_test({**job, "test": f"{name}.{test}"}, device)
        elif inspect.isfunction(value) and name.startswith("test"):
            cases |= cases_of_test(job, device)
    return cases


class _Result(unittest.TestResult):
    """Keeps the exceptions themselves."""

    def __init__(self) -> None:
        super().__init__()
        self.raised: list[BaseException] = []

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.raised.append(err[1])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.raised.append(err[1])


def _run_unittest(cls: type[unittest.TestCase], name: str) -> None:
    result = _Result()
    unittest.TestSuite([cls(name)]).run(result)  # a suite, for setUpClass and setUpModule
    if result.raised:
        error = result.raised[0]
        raise error.__cause__ if type(error) is Exception and error.__cause__ else error  # torch adds the sample's name
    if result.skipped or result.expectedFailures:
        raise unittest.SkipTest(result.skipped[0][1] if result.skipped else "it is an expected failure")


def _run_pytest(job: dict[str, Any]) -> None:
    reports: list[Any] = []
    raised: list[BaseException] = []

    class Listener:
        def pytest_exception_interact(self, call: Any) -> None:
            raised.append(call.excinfo.value)

        def pytest_runtest_logreport(self, report: Any) -> None:
            reports.append(report)

    node = "::".join([job["file"], *job["test"].split(".")])
    options = ["-q", "-p", "no:cacheprovider", "-p", "no:drynpu", "-o", "addopts=", "--confcutdir", job["suite"]]
    importlib.import_module("pytest").main([node, *options], plugins=[Listener()])
    for report in reports:
        if report.failed:
            raise raised[0] if raised else AssertionError(report.longreprtext)
    if not any(report.passed and report.when == "call" for report in reports):
        raise unittest.SkipTest("pytest skipped it" if reports else "pytest could not collect it")
