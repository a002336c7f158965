"""Each bundled check passes on the device, and fails when the API that it checks is sabotaged."""

import ast
import gc
import inspect
import logging
import runpy
import sys
import types
import unittest

import pytest
import torch
import torch.utils.checkpoint

from drynpu.consistency.audit.library import Library
from drynpu.consistency.bundled import CHECKS, BundledChecks
from drynpu.consistency.submitting.composing import from_bundled
from drynpu.consistency.worker.describe import walk
from drynpu.torch_install import find_torch

BUNDLED = BundledChecks(Library(find_torch().folder))
PAIRS = {f"{api}-{job.test}": (api, job) for api, jobs in sorted(BUNDLED.by_api.items()) for job in jobs}
EXPORTER = "torch.package.PackageExporter"

# Wrong in one detail, where the general sabotage is wrong altogether. Each is given the original.
SUBTLE = {
    "torch.utils.checkpoint.detach_variable": [
        lambda real: lambda inputs: real(tuple(inputs)),
        lambda real: lambda inputs: tuple(x.detach() if torch.is_tensor(x) else x for x in real(inputs)),
        lambda real: lambda inputs: real(tuple(x.cpu() if torch.is_tensor(x) else x for x in real(inputs))),
    ],
    "torch.utils.checkpoint.SelectiveCheckpointContext.__init__": [
        lambda real: lambda self, *, is_recompute, **rest: real(self, is_recompute=not is_recompute, **rest),
    ],
    f"{EXPORTER}.all_paths": [lambda real: lambda self, source, target: self.dependency_graph_string()],
    f"{EXPORTER}.get_unique_id": [lambda real: lambda self: "0", lambda real: lambda self: int(real(self))],
    f"{EXPORTER}.dependency_graph_string": [lambda real: lambda self: "digraph G {\n}"],
    f"{EXPORTER}.register_intern_hook": [
        lambda real: lambda self, hook: real(self, hook) and types.SimpleNamespace(remove=lambda: None),
    ],
    f"{EXPORTER}.close": [lambda real: lambda self: self._finalize_zip()],
}


@pytest.fixture(autouse=True)
def default_device_type_is_restored(monkeypatch):
    """A check restores it through the very functions that are sabotaged."""
    owner = torch.utils.checkpoint.DefaultDeviceType
    monkeypatch.setattr(owner, "_default_device_type", owner._default_device_type)


def result_of(job):
    """The file is imported anew, so that it sees the sabotage."""
    owner, method = job.test.split(".")
    result = unittest.TestResult()
    runpy.run_path(job.file)[owner](method).run(result)
    if "checkpoint" in job.file and not result.wasSuccessful():
        gc.collect()  # an abandoned checkpoint() pops autograd's hooks when it is collected, in whichever test runs
    return result


def owner_of(api):
    found = walk(api)
    if len(found) <= api.count("."):
        pytest.skip(f"torch {torch.__version__} has no {api}")
    return found[-2], api.rpartition(".")[2], found[-1]


def hollow(real):
    """Something of the same kind that does nothing."""
    if inspect.isclass(real) and issubclass(real, Exception):
        return type("Hollow", (Exception,), {})
    if inspect.isclass(real):

        def nothing(*args, **kwargs):
            return None

        members = {name: nothing for name in dir(real) if not name.startswith("_")}
        return type("Hollow", (), {**members, "__init__": nothing, "__enter__": nothing, "__exit__": nothing})
    return (lambda *args, **kwargs: None) if callable(real) else None


@pytest.mark.parametrize("pair", PAIRS)
def test_check_passes_and_then_fails_under_sabotage(pair, monkeypatch):
    api, job = PAIRS[pair]
    owner, name, real = owner_of(api)
    sound = result_of(job)
    if sound.skipped and sound.skipped[0][1].startswith("this torch has no"):
        pytest.skip(sound.skipped[0][1])
    assert sound.wasSuccessful() and not sound.skipped, "".join(text for _, text in sound.errors + sound.failures)
    monkeypatch.setattr(owner, name, hollow(real))
    assert not result_of(job).wasSuccessful()


@pytest.mark.parametrize(("api", "number"), [(api, n) for api, ways in SUBTLE.items() for n in range(len(ways))])
def test_a_subtle_fault_is_caught(api, number, monkeypatch):
    owner, name, real = owner_of(api)
    monkeypatch.setattr(owner, name, SUBTLE[api][number](real))
    assert not all(result_of(job).wasSuccessful() for job in BUNDLED.jobs(api.removesuffix(".__init__")))


@pytest.mark.parametrize("path", sorted(CHECKS.glob("*.py")), ids=lambda path: path.name)
def test_a_check_file_stands_alone_and_each_test_has_an_api(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {module.partition(".")[0] for module in modules} <= {"torch", *sys.stdlib_module_names}
    written = {node.name for node in nodes if isinstance(node, ast.FunctionDef) and node.name.startswith("test")}
    assert written == {job.test.partition(".")[2] for _, job in PAIRS.values() if job.file == str(path)}


def test_checks_run_on_the_device():
    assert runpy.run_path(CHECKS / "test_utils_checkpoint_api.py")["DEVICE"].type == "npu"


def test_adding_a_check_is_adding_a_file(library, tmp_path):
    (tmp_path / "test_new.py").write_text("import torch\ndef test_mirror(x): assert torch.flip(x, [0]).any()")
    assert [job.test for job in BundledChecks(library, tmp_path).jobs("torch.flip")] == ["test_mirror"]


@pytest.mark.parametrize("path", sorted(CHECKS.glob("*.py")), ids=lambda path: path.name)
def test_a_check_passes_as_it_is_handed_in(path, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("LoggingTensor"), "handlers", [])  # pytest's cannot format its records
    text = from_bundled(path.read_text(encoding="utf-8"))
    assert "import TestCase, run_tests" in text and "unittest.TestCase" not in text and "mypy" not in text
    (tmp_path / path.name).write_text(text, encoding="utf-8")
    module, result = types.SimpleNamespace(**runpy.run_path(str(tmp_path / path.name))), unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(module).run(result)
    assert result.testsRun and result.wasSuccessful(), "".join(text for _, text in result.errors + result.failures)
