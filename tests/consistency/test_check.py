import sys

import pytest
import torch

from drynpu.consistency import environments
from drynpu.consistency.environments import Environment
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
            self.assertEqual(rnn.pad_sequence([torch.ones(1, device=DEVICE)]).shape, (1, 1))
        def test_written_for_the_cpu(self):
            self.assertEqual(torch.is_floating_point(torch.ones(1)), True)
        def test_tied_to_the_cpu(self):
            self.assertEqual(torch.is_complex(torch.from_numpy(torch.ones(1).numpy())), False)
        def test_differs_on_the_device(self):
            self.assertEqual(torch.numel(torch.ones(1, device=DEVICE)), 1 if DEVICE == "cpu" else 2)
        def test_for_another_torch(self):
            self.assertEqual(torch.typename(1), "integer")
        def test_beyond_the_dry_run(self):
            if DEVICE == "npu":
                raise NotImplementedError("torch_npu.x is not implemented in drynpu.")
            self.assertTrue(torch.is_grad_enabled())

    @pytest.mark.parametrize("value", [1, "a"])
    def test_in_pytest_style(value):
        assert not torch.is_tensor(value)
    """
APIS = ["is_storage", "nn.utils.rnn.pad_sequence", "is_floating_point", "is_complex", "numel", "typename", "is_tensor"]


@pytest.fixture(scope="module")
def results(report_of, write_files, tmp_path_factory):
    files = {"test_it.py": SUITE, "test_old.py": "import torch, gone\ndef test_it(): assert torch.is_nonzero(1)"}
    folder = write_files(tmp_path_factory.mktemp("suite"), files)
    report = report_of("verify", *APIS, "is_nonzero", "is_grad_enabled", "--tests", folder, "--timeout", 8, status=1)
    return {result["api"]: result for result in report["results"]}


def counts(result):
    [run] = result["runs"]
    assert run["device"] == "npu"
    return run["passed"], run["failed"], run["skipped"]


def test_a_crash_or_a_hang_does_not_end_the_run(results):
    crash, hang, afterwards = results["is_storage"]["runs"][0]["tests"]
    assert ("crashed" in crash["message"], crash["on_cpu"]) == (True, "failed")
    assert ("hung" in hang["message"], hang["on_cpu"]) == (True, "passed")
    assert afterwards["status"] == "passed"


@pytest.mark.parametrize(
    ("api", "expected", "device_use", "verdict", "action"),
    [
        ("nn.utils.rnn.pad_sequence", (1, 0, 0), "tensor", "consistent", "reuse-upstream-test"),
        ("is_tensor", (1, 0, 0), "none", "consistent", "reuse-upstream-test"),
        ("is_floating_point", (1, 0, 0), "tensor", "consistent", "adapt-upstream-test"),
        ("is_complex", (0, 0, 1), "tensor", "unverified", "adapt-upstream-test"),
        ("numel", (0, 1, 0), "tensor", "inconsistent", "fix-api"),
        ("typename", (0, 1, 0), "unknown", "inconclusive", "adapt-upstream-test"),
        ("is_grad_enabled", (0, 0, 1), "unknown", "unverified", "adapt-upstream-test"),
        ("is_nonzero", (0, 0, 1), "unknown", "unverified", "adapt-upstream-test"),
    ],
)
def test_what_follows_from_an_upstream_test(results, api, expected, device_use, verdict, action):
    result = results[api]
    assert (counts(result), result["device_use"], result["verdict"]) == (expected, device_use, verdict)
    assert action in result["actions"]
    assert ("fix-api" in result["actions"]) == (verdict == "inconsistent")


def test_an_operator_is_compared_with_the_cpu(report_of):
    results = report_of("check", "Tensor.cumsum_", "torch.absolute", "F.dropout", "torch.empty_like")["results"]
    for result in results:
        passed, failed, _ = counts(result)
        assert (passed > 0, failed, result["device_use"]) == (True, 0, "tensor"), result
    assert "abs[float32]" in [test["test"] for test in results[1]["runs"][0]["tests"]]


@pytest.mark.parametrize("fault", [lambda y: y + 0.1, lambda y: y.half(), lambda y: y.detach() + 0 * y])
def test_the_comparison_sees_a_wrong_value_dtype_or_gradient(fault, monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db

    [op] = [op for op in op_db if op.name == "sin"]
    monkeypatch.setattr(op, "op", lambda x: fault(torch.sin(x)) if x.is_npu else torch.sin(x))
    with pytest.raises(AssertionError):
        cases_of_operator({"test": "torch.sin", "dtypes": []}, "npu")["sin[float32]"]()


def test_a_card_is_used_if_it_works_and_simulated_if_not(tmp_path, monkeypatch, capsys):
    (tmp_path / "davinci0").touch()
    monkeypatch.setattr(environments, "_DEVICE_FILES", tmp_path)
    # This process is under the dry run, which must not pass for the card.
    assert Environment(sys.executable).with_device().mode == "dry-run"
    assert "the card does not work" in capsys.readouterr().err

    working = tmp_path / "python"
    working.write_text("""#!/bin/sh\nprintf '{"event": "ready"}\\n{"event": "end"}\\n' >> "$3"\n""")
    working.chmod(0o755)
    assert Environment.of(str(working)).with_device().mode == "card"


def test_a_refusal_of_the_card_fails_a_check_whatever_the_variables_say(report_of, write_files, tmp_path, monkeypatch):
    monkeypatch.setenv("DRYNPU_KEEP_GOING", "1")
    source = """
        import torch
        def test_it():
            x = torch.ones([2] * 9, device="npu" if hasattr(torch, "npu") else "cpu")
            assert torch.numel(x.transpose(0, 8).contiguous()) == 512
        """
    report = report_of("check", "torch.numel", "--tests", write_files(tmp_path, {"test_it.py": source}), status=1)
    assert report["results"][0]["verdict"] == "inconsistent"


def test_a_python_that_cannot_run_checks_is_bad_input(command, tmp_path):
    assert "is not a program" in command("check", "torch.add", "--python", tmp_path / "none", status=2).stderr
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    assert "No module named 'torch'" in command("check", "torch.add", "--python", bare, status=2).stderr
