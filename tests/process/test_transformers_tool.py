"""tools/run_transformers_tests.py, on a made-up checkout."""

import sys

import pytest

from helpers import ROOT, run

TESTS = """
import os, pathlib, unittest
import pytest

ON_NPU = os.environ["TRANSFORMERS_TEST_DEVICE"] == "npu"

def test_same():
    assert ("DRYNPU_DEVICES" in os.environ) == ON_NPU
    with open("runs", "a") as runs:
        runs.write(".")

def test_crash():
    if ON_NPU and not os.path.exists("fixed"):
        os.kill(os.getpid(), 9)

def test_broken_everywhere():
    assert False

@pytest.mark.skipif(ON_NPU, reason="not for npu")
def test_skipped():
    pass

class Parts(unittest.TestCase):
    def test_one_part_fails(self):
        with self.subTest():
            assert not ON_NPU or os.path.exists("fixed"), "a part failed"
"""


@pytest.mark.slow
def test_it_compares_the_two_sides_and_repeats_only_failures(tmp_path):
    (tmp_path / "tests/models/toy").mkdir(parents=True)
    (tmp_path / "tests/models/toy/test_modeling_toy.py").write_text(TESTS)
    command = sys.executable, ROOT / "tools/run_transformers_tests.py", tmp_path
    assert "has no tests/models/other/" in run(*command, "other", status=1).stderr
    command += "toy", "--results", tmp_path / "results"
    first = run(*command, status=1).stdout
    for line in ("test_crash: the process ended", "test_skipped: not for npu", "a part failed", "25.0%; 33.3% without"):
        assert line in first
    assert "test_broken_everywhere" not in first
    (tmp_path / "fixed").touch()
    assert "75.0%; 100.0% without" in run(*command, "--min-rate", 75).stdout
    assert (tmp_path / "runs").read_text() == ".."
