"""Checks of APIs that have no bundled check: their verdicts, with and without a fault, and the tests that they give."""

import ast
import json
import re
import runpy
import types
import unittest
from pathlib import Path

import pytest
import torch

from drynpu.consistency.checking.comparing import compare
from drynpu.consistency.checking.convicting import Judge, Retrial
from drynpu.consistency.checking.limits import Limits
from drynpu.consistency.report.markdown import as_markdown
from drynpu.consistency.report.text import as_text
from drynpu.consistency.support import Support
from drynpu.consistency.worker.faults import planted
from drynpu.consistency.worker.subject import Subject
from helpers import ROOT
from sweeps import WHOLE

PAD = "torch.nn.utils.rnn.pad_sequence"
# An API of each kind, the fault to plant in it, and the folder of its test. `make test` takes the first three.
KINDS = {
    PAD: ("wrong", "nn"),
    "torch.fx.node._type_repr": ("wrong", "fx"),
    "torch.nn.Bilinear": ("wrong", "nn"),
    "torch.fx.Graph.eliminate_dead_code": ("raises", "fx"),
    "torch.fx.Node.prev": ("wrong", "fx"),
    "torch.utils.data.SubsetRandomSampler": ("skips", "utils"),
    "torch.autograd.grad_mode.inference_mode": ("skips", "autograd"),
    "torch._C._nn.unflatten_dense_tensors": ("wrong", "nn"),
    "torch._C._distributed_c10d.Store.get": ("raises", "distributed"),
    "torch.set_default_dtype": ("skips", ""),
    "torch.optim.Adagrad.step": ("skips", "optim"),
    "torch.QInt8Storage.dtype": ("wrong", ""),
}
APIS = list(KINDS)[: None if WHOLE else 3]
SUITE = """
    import torch
    def test_shape():
        assert torch.nn.utils.rnn.pad_sequence([torch.ones(2), torch.ones(1)]).shape == (2, 2)
    def test_values():
        assert torch.nn.utils.rnn.pad_sequence([torch.ones(2), torch.ones(1)]).tolist() == [[1, 1], [1, 0]]
    """


@pytest.fixture(scope="module")
def folder(write_files, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("any"), {"suite/test_pad.py": SUITE})


@pytest.fixture(scope="module")
def sound(report_of, folder):
    report = report_of("verify", *APIS, "--emit-test", folder / "test")
    return {result["api"]: result for result in report["results"]}


def with_faults(report_of, faults, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANTED_FAULT", ";".join(f"{fault} {api}" for api, fault in faults.items()))
        patch.setenv("PYTHONPATH", str(ROOT / "tools/planted_fault"), prepend=":")
        return report_of("verify", *arguments, status=1)


@pytest.fixture(scope="module")
def broken(report_of, folder):
    runs = [APIS[:2], *([api] for api in APIS[2:])]  # some of the rest are each other's tools
    reports = [
        with_faults(report_of, {api: KINDS[api][0] for api in apis}, *apis, "--tests", folder / "suite")
        for apis in runs
    ]
    return {result["api"]: result for report in reports for result in report["results"]}


def passes(file):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(types.SimpleNamespace(**runpy.run_path(str(file)))).run(result)
    assert result.testsRun and not result.skipped
    return result.wasSuccessful()


@pytest.mark.sweep
@pytest.mark.parametrize("api", APIS)
def test_it_is_consistent_until_it_is_broken_on_the_npu(api, sound, broken):
    assert (sound[api]["verdict"], broken[api]["verdict"]) == ("consistent", "inconsistent")
    assert "fix-api" in broken[api]["actions"]


@pytest.mark.sweep
@pytest.mark.parametrize("api", APIS)
def test_its_emitted_test_passes_until_it_is_broken(api, sound, folder):
    emitted = sound[api]["emitted_test"]
    file = Path(emitted["file"])
    assert (emitted["skeleton"], file.parent) == (False, folder / "test" / KINDS[api][1])
    text = file.read_text()
    assert "import TestCase, run_tests" in text and not re.search("drynpu|pickle", text) and ast.parse(text)
    assert passes(file)
    with planted(Subject(api), "wrong", "npu"):
        assert not passes(file)


def test_a_verdict_says_what_it_rests_on(sound, broken):
    with_tensors, without = (sound[api]["runs"][0]["basis"] for api in APIS[:2])
    assert (with_tensors["takes_tensors"], with_tensors["notices"]) == (True, ["nothing", "wrong"])
    assert without["matched"] and "invented" in without["from"]
    assert "assertRaises" in Path(sound[PAD]["emitted_test"]["file"]).read_text()
    convicting = next(test for test in broken[PAD]["runs"][0]["tests"] if test["kind"] == "invented" and test["cause"])
    assert "and on the CPU" in convicting["message"] and "pad_sequence(" in convicting["source"]


def test_a_test_that_fails_on_a_wrong_value_is_not_skipped(broken):
    tests = {test["test"]: test["status"] for test in broken[PAD]["runs"][0]["tests"] if test["kind"] == "upstream"}
    assert tests == {"test_shape": "passed", "test_values": "failed"}


@pytest.mark.slow
def test_a_fault_in_a_tool_of_the_check_convicts_nobody(report_of):
    faults = {"torch.nn.utils.rnn.pack_sequence": "wrong"}
    report = with_faults(report_of, faults, "nn.utils.rnn.PackedSequence.float", *faults)
    assert [result["verdict"] for result in report["results"]][1] == "inconsistent"
    assert report["results"][0]["verdict"] != "inconsistent"


@pytest.mark.slow
def test_a_wrong_distribution_is_convicted(report_of):
    api = "torch.nn.init.normal_"
    assert report_of("verify", api)["results"][0]["verdict"] == "consistent"
    assert with_faults(report_of, {api: "wrong"}, api)["results"][0]["verdict"] == "inconsistent"


@pytest.mark.slow
def test_what_differs_by_design_is_not_convicted(report_of):
    apis = ["Tensor.is_cpu", "Tensor.numpy", "Tensor.get_device", "Tensor.data_ptr", "Tensor.cpu", "Tensor.new_empty"]
    apis += ["accelerator.is_available", "get_device_module", "_utils._get_device_index", "seed", "Tensor.map_"]
    results = report_of("verify", *apis)["results"]
    assert {result["verdict"] for result in results} <= {"consistent", "unverified"}
    assert (results[-1]["verdict"], [limit["name"] for limit in results[-1]["limits"]]) == ("unverified", ["cpu-only"])


@pytest.mark.slow
@pytest.mark.parametrize("api", ["torch.rand", "torch.zeros"])
def test_a_factory_is_checked_on_the_device(api, report_of, tmp_path):
    [result] = report_of("verify", api, "--emit-test", tmp_path)["results"]
    assert (result["verdict"], result["device_use"]) == ("consistent", "tensor")
    text = Path(result["emitted_test"]["file"]).read_text()
    first = text.split("def test_")[1]
    assert re.search(rf"result = {api}\(.*device=device", first) and "device_type" in first and "out=" not in first


@pytest.mark.parametrize(("error", "status"), [("Expected a 'npu' device type", "set aside"), ("no", "differs")])
def test_a_factory_is_not_convicted_for_an_argument_of_the_cpus(error, status):
    before = {"facts": {}, "devices": []}
    cpu = {"snapshots": [before, {"facts": {}, "devices": ["cpu"]}], "raised": None}
    npu = {"snapshots": [before], "raised": {"type": "RuntimeError", "message": error}}
    retrial = Retrial([(cpu, npu)], controls=[cpu], names_the_device=True)
    judge = Judge("torch.rand", Limits(Support("A2", None), True), 1e-4)
    assert judge.decide(cpu, npu, lambda: retrial, set()).status == status


OWN = """
    import unittest
    import torch
    import torch_npu
    from torch.nn.utils.rnn import invert_permutation

    class TestIt(unittest.TestCase):
        def test_it(self):
            order = torch.tensor([2, 0, 1], device="{device}")
            {statement}
    """
OWN_FILES = {
    "good": ("npu", "self.assertEqual(invert_permutation(order).tolist(), [1, 2, 0])"),
    "blind": ("npu", "invert_permutation(order)"),
    "host": ("cpu", "self.assertEqual(invert_permutation(order).tolist(), [1, 2, 0])"),
    "idle": ("npu", "self.assertEqual(len(order), 3)"),
    "failing": ("npu", "self.assertEqual(invert_permutation(order).tolist(), [])"),
}


def test_a_contributors_own_tests_are_judged(report_of, write_files, tmp_path):
    write_files(tmp_path, {f"test_{n}.py": OWN.format(device=d, statement=s) for n, (d, s) in OWN_FILES.items()})
    options = [word for name in OWN_FILES for word in ("--test-file", tmp_path / f"test_{name}.py")]
    report = report_of("verify", "nn.utils.rnn.invert_permutation", *options, status=1)
    [result] = report["results"]
    keys = "passed", "failed", "calls_api", "on_device", "notices_fault"
    assert dict(zip(OWN_FILES, [tuple(one[key] for key in keys) for one in result["test_files"]], strict=True)) == {
        "good": (1, 0, True, True, True),
        "blind": (1, 0, True, True, False),
        "host": (1, 0, True, False, False),
        "idle": (1, 0, False, False, False),
        "failing": (0, 1, True, True, False),
    }
    assert "own" in result["runs"][0]["basis"]["from"] and json.dumps(report)
    for said in (as_text(report), as_markdown(report), as_markdown(report, pull_request=True)):
        assert "test_good.py" in said and "It never calls the API" in said and "It notices a planted fault" in said


@pytest.mark.parametrize(
    ("api", "use"),
    [
        ("torch.Size.numel", lambda: torch.Size([2]).numel()),
        ("torch.dtype.itemsize", lambda: torch.float32.itemsize),
        ("torch.Tensor.ndimension", lambda: torch.ones(1, device="npu").ndimension()),
        ("torch.nn.Linear.in_features", lambda: torch.nn.Linear(1, 1, device="npu").in_features),
        ("torch.nn.Flatten", lambda: torch.nn.Flatten().start_dim),
        (
            "torch.utils.checkpoint.DefaultDeviceType.get_device_type",
            lambda: torch.utils.checkpoint.DefaultDeviceType.get_device_type(),
        ),
    ],
)
def test_a_fault_can_be_planted_in_each_kind_of_api_and_taken_out(api, use):
    subject, right = Subject(api), use()
    with planted(subject, "wrong", "npu") as calls:
        assert use() != right and calls.count
    assert use() == right


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [False, True])
def test_an_api_that_reads_the_backends_name_is_not_convicted_for_it(report_of, write_files, tmp_path, is_cached):
    test = f"""
        import torch
        {"torch.overrides.get_testing_overrides()" if is_cached else ""}
        def test_it():
            assert torch.abs in torch.overrides.get_testing_overrides()
        """
    suite = write_files(tmp_path, {"test_overrides.py": test})
    [result] = report_of("verify", "torch.overrides.get_testing_overrides", "--tests", suite)["results"]
    assert result["verdict"] == "consistent"
    assert result["runs"][0]["basis"]["calls_recorded"]


@pytest.mark.slow
def test_an_emitted_test_states_the_mode_of_a_module(report_of, tmp_path):
    [result] = report_of("verify", "torch.nn.ModuleDict", "--emit-test", tmp_path)["results"]
    assert "self.assertIs(result.training, True)" in Path(result["emitted_test"]["file"]).read_text()


def trace(facts, **more):
    snapshots = [{"facts": {}, "devices": ["npu"]}, {"facts": facts, "devices": [], **more}]
    return {"snapshots": snapshots, "raised": None}


def test_an_item_that_is_none_on_the_npu_alone_is_a_difference():
    assert compare(trace({"type(result[0]).__name__": '"Mode"'}), trace({"result[0]": "None"}), 1e-4).differences


@pytest.mark.parametrize(("on_cpu", "status"), [("([], [])", "set aside"), ("([1], [])", "differs")])
def test_the_cpu_may_have_nothing_to_say_about_devices(on_cpu, status):
    cpu, npu = trace({"result": on_cpu}), trace({"result": "([0], [])"}, asked=["get_device_module"])
    judge = Judge("torch.states", Limits(Support("A2", None), True), 1e-4)
    npu_again = Retrial([(trace({"result": on_cpu}, asked=["get_device_module"]), npu)])
    assert judge.decide(cpu, npu, lambda: npu_again, set()).status == status
