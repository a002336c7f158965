import sys

import pytest
import torch

from drynpu.consistency import environments
from drynpu.consistency.checking.bench import Bench
from drynpu.consistency.checking.convicting import Judge
from drynpu.consistency.checking.limits import Limits
from drynpu.consistency.checking.tests import explain
from drynpu.consistency.environments import Environment
from drynpu.consistency.results import Run
from drynpu.consistency.running import Job, Outcome
from drynpu.consistency.support import Support
from drynpu.consistency.worker.operators import cases_of_operator

# The APIs are ones that OpInfo lacks, which keeps these runs short.
SUITE = """
    import os, time, unittest
    import pytest
    import torch
    from torch.nn.utils import rnn

    DEVICE = "npu" if hasattr(torch, "npu") else "cpu"

    class TestIt(unittest.TestCase):
        def test_a_crash(self):
            self.assertTrue(torch.is_storage(1) or os.abort())
        def test_b_hang(self):
            self.assertFalse(torch.is_storage(time.sleep(600 if DEVICE == "npu" else 0)))
        def test_c_afterwards(self):
            self.assertFalse(torch.is_storage(1))
        def test_device_generic(self):
            self.assertEqual(torch.numel(torch.ones(2, device=DEVICE)), 2)
        def test_a_limit_elsewhere(self):
            x = torch.ones([2] * 9, device=DEVICE)
            self.assertEqual(torch.numel(x.transpose(0, 8).contiguous()), 512)
        def test_a_bystander(self):
            self.assertEqual(torch.numel(torch.ones(2, device=DEVICE)), 2 if DEVICE == "cpu" else 3)
        def test_for_another_torch(self):
            self.assertEqual(torch.numel(torch.ones(2)), "two")
        def test_beyond_the_dry_run(self):
            if DEVICE == "npu":
                raise NotImplementedError("torch_npu.x is not implemented in drynpu.")
            self.assertEqual(torch.numel(torch.ones(1)), 1)
        def test_written_for_the_cpu(self):
            self.assertEqual(torch.is_complex(torch.ones(1)), False)
        def test_tied_to_the_cpu(self):
            self.assertEqual(torch.is_complex(torch.from_numpy(torch.ones(1).numpy())), False)
        def test_only_with_cuda(self):
            if torch.cuda.is_available():
                self.assertTrue(rnn.pack_sequence([torch.ones(1)]).cuda().is_cuda)

    @pytest.mark.parametrize("value", [1, "a"])
    def test_in_pytest_style(value):
        assert torch.is_complex(torch.ones(1)) != value
    """


@pytest.fixture(scope="module")
def suite(write_files, tmp_path_factory):
    files = {"test_it.py": SUITE, "test_old.py": "import torch, gone\ndef test_it(): assert torch.is_complex(1)"}
    return write_files(tmp_path_factory.mktemp("suite"), files)


@pytest.fixture(scope="module")
def results(report_of, suite):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRYNPU_KEEP_GOING", "1")  # under which a refusal would pass
        report = report_of("verify", "numel", "is_complex", "nn.utils.rnn.PackedSequence.cuda", "--tests", suite)
    return {result["api"].rpartition(".")[2]: result for result in report["results"]}


def upstream(result):
    [run] = result["runs"]
    assert run["device"] == "npu"
    return {test["test"].rpartition(".")[2]: test for test in run["tests"] if test["kind"] == "upstream"}


@pytest.mark.slow
def test_a_crash_or_a_hang_does_not_end_the_run(report_of, suite):
    [result] = report_of("verify", "is_storage", "--tests", suite, "--timeout", 8, status=1)["results"]
    crash, hang, afterwards = upstream(result).values()
    assert ("crashed" in crash["message"], crash["on_cpu"]) == (True, "failed")
    assert ("hung" in hang["message"], hang["on_cpu"]) == (True, "passed")
    assert (afterwards["status"], result["verdict"]) == ("passed", "inconclusive")


@pytest.mark.parametrize(
    ("api", "test", "status", "cause", "said"),
    [
        ("numel", "test_device_generic", "passed", None, ""),
        ("numel", "test_a_limit_elsewhere", "skipped", "limit", "a limit of the card elsewhere"),
        ("numel", "test_a_bystander", "failed", "another", "2 != 3"),
        ("numel", "test_for_another_torch", "failed", "another", "2 != 'two'"),
        ("numel", "test_beyond_the_dry_run", "skipped", None, "the dry run lacks"),
        ("is_complex", "test_written_for_the_cpu", "passed", None, ""),
        ("is_complex", "test_in_pytest_style", "passed", None, ""),
        ("is_complex", "test_tied_to_the_cpu", "skipped", None, "needs adapting"),
        ("is_complex", "test_it", "skipped", None, "could not be loaded"),
    ],
)
def test_a_test_that_fails_for_another_reason_convicts_nobody(results, api, test, status, cause, said):
    outcome = upstream(results[api])[test]
    assert (outcome["status"], outcome["cause"]) == (status, cause) and said in outcome["message"]
    assert status != "failed" or "self.assertEqual(torch.numel" in outcome["place"]
    assert (results[api]["verdict"], results[api]["device_use"]) == ("consistent", "tensor")


def test_actions_follow_from_how_the_tests_ran(results):
    assert [result["actions"][0] for result in results.values()] == ["reuse-upstream-test"] + [
        "adapt-upstream-test"
    ] * 2


def test_a_test_that_passes_without_calling_the_api_proves_nothing(results):
    assert upstream(results["cuda"])["test_only_with_cuda"]["status"] == "passed"
    assert results["cuda"]["verdict"] == "unverified"


@pytest.mark.slow
def test_an_operator_is_compared_with_the_cpu(report_of):
    results = report_of("check", "Tensor.cumsum_", "torch.absolute", "F.dropout", "torch.empty_like")["results"]
    for result in results:
        assert (result["verdict"], result["runs"][0]["failed"], result["device_use"]) == ("consistent", 0, "tensor")
    assert "abs[float32]" in [test["test"] for test in results[1]["runs"][0]["tests"]]


@pytest.mark.parametrize("fault", [lambda y: y + 0.1, lambda y: y.half(), lambda y: y.detach() + 0 * y])
def test_the_comparison_sees_a_wrong_value_dtype_or_gradient(fault, monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db

    [op] = [op for op in op_db if op.name == "sin"]
    monkeypatch.setattr(op, "op", lambda x: fault(torch.sin(x)) if x.is_npu else torch.sin(x))
    with pytest.raises(AssertionError):
        cases_of_operator({"test": "torch.sin", "dtypes": []}, "npu")["sin[float32]"]()


@pytest.mark.parametrize(("has_died", "verdict"), [(True, "inconclusive"), (False, "inconsistent")])
def test_an_operator_is_not_convicted_by_one_time_out(has_died, verdict):
    bench = Bench(None, None, Judge("torch.sin", Limits(Support("A2", None), True), 1e-4), "torch", 60)
    outcome = Outcome(Job("opinfo", "torch.sin"), "sin[float32]", "failed", has_died=has_died)
    explain(bench, [outcome], [])
    assert Run({}, True, [outcome]).verdict == verdict


def test_a_card_is_used_if_it_works_and_simulated_if_not(tmp_path, monkeypatch, capsys):
    (tmp_path / "davinci0").touch()
    monkeypatch.setattr(environments, "_DEVICE_FILES", tmp_path)
    # This process is under the dry run, which must not pass for the card.
    assert Environment(sys.executable).with_device().mode == "dry-run"
    assert "the card does not work" in capsys.readouterr().err

    working = tmp_path / "python"
    working.write_text("""#!/bin/sh\nprintf '{"event": "identified"}\\n{"event": "end"}\\n' >> "$3"\n""")
    working.chmod(0o755)
    assert Environment.of(str(working)).with_device().mode == "card"


def test_a_python_that_cannot_run_checks_is_bad_input(command, tmp_path):
    assert "is not a program" in command("check", "torch.add", "--python", tmp_path / "none", status=2).stderr
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    assert "No module named 'torch'" in command("check", "torch.add", "--python", bare, status=2).stderr
