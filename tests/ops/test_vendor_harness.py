"""torch_npu.testing, and the script that runs files written for it."""

import sys
import textwrap

import numpy as np
import pytest
import torch

from drynpu.npu.cann import _is_gte_cann_version
from helpers import ROOT, assert_same, run
from torch_npu.testing import common_utils, testcase

SCRIPT = [sys.executable, ROOT / "tools/run_vendor_tests.py"]
HEADER = """
import os, time, unittest, numpy as np, torch, torch_npu
from torch_npu.testing.testcase import TestCase, run_tests
from torch_npu.testing.common_utils import SupportedDevices, SkipIfNotGteCANNVersion, create_common_tensor
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU
from torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
"""
FILES = {
    "test_mixed.py": """
        @instantiate_tests
        class Mixed(TestCase):
            @SupportedDevices(["Ascend910B"])
            @SkipIfNotGteCANNVersion("8.1.RC1")
            def test_gelu(self):
                host, card = create_common_tensor([np.float32, 2, (3, 4)], -1, 1)
                self.assertRtolEqual(torch.nn.functional.gelu(host), torch_npu.npu_gelu(card))
            @Dtypes(torch.half, torch.float)
            @Formats(0, 2)
            def test_variants(self, device, dtype, npu_format):
                self.assertEqual(torch.ones(1, device=device, dtype=dtype), 1)
            def test_subtests(self):
                for number in range(3):
                    with self.subTest(number):
                        self.assertEqual(number, 2)
            @SupportedDevices(["Ascend950"])
            def test_another_chip(self): self.fail()
            @skipIfUnsupportMultiNPU(99)
            def test_many_cards(self): self.fail()
            @unittest.skip("for now")
            def test_skipped(self): self.assertTrue(torch.ones(1).npu().is_npu)
        if __name__ == "__main__":
            run_tests()
    """,
    "test_crash.py": """
        class Crash(TestCase):
            def test_a(self): self.assertEqual(1, 1)
            def test_b(self): os._exit(3)
            def test_c(self): self.assertEqual(1, 1)
    """,
    "test_slow.py": """
        class Slow(TestCase):
            def test_sleep(self): time.sleep(600)
    """,
    "test_lacking.py": "from torch_npu import npu_hans_encode",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(HEADER + textwrap.dedent(text), encoding="utf-8-sig", newline="\r\n")
    return tmp_path


@pytest.mark.slow
def test_the_script_counts_every_outcome(folder):
    report = run(*SCRIPT, folder, "--timeout", 8, "-j", 4, status=1).stdout
    assert report.endswith("4 files: 6 passed, 5 failed, 3 skipped. Pass rate 54.5%, skips not counted.\n")
    for line in ("Crash.test_c: the process ended with status 3", "Slow.test_sleep: the time limit", "npu_hans_encode"):
        assert line in report
    assert sorted(path.name for path in folder.iterdir()) == sorted(FILES)


def test_the_script_selects_and_unskips(folder):
    report = run(*SCRIPT, folder, "--implemented", "--unskip", "--min-rate", 80).stdout
    assert "1 files: 6 passed, 1 failed, 2 skipped" in report


def test_the_script_with_nothing_to_run(tmp_path):
    assert run(*SCRIPT, tmp_path, status=1).stderr == f"Error: no test_*.py file to run in {tmp_path}\n"


def few_wrong(count):
    return np.concatenate([np.full(count, 2), np.ones(20000 - count)]).astype(np.float32)


@pytest.mark.parametrize(
    ("method", "x", "y", "passes"),
    [
        ("assertRtolEqual", few_wrong(0), few_wrong(2), True),
        ("assertRtolEqual", few_wrong(0), few_wrong(3), False),
        ("assertRtolEqual", torch.tensor([1e6]), torch.tensor([1e6 + 50]), True),
        ("assertRtolEqual", torch.tensor([1, torch.nan]), torch.tensor([1, torch.nan]), True),
        ("assertRtolEqual", torch.tensor([1.0]), torch.tensor([torch.nan]), False),
        ("assertRtolEqual", torch.ones(2), torch.ones(2).half(), False),
        ("assertRtolEqual", torch.ones(2), torch.ones(1), False),
        ("assertRtolEqual", [torch.ones(1).bfloat16()], [torch.ones(1).bfloat16() * 1.01], False),
        ("assertRtolEqual", np.array([True]), np.array([False]), False),
        ("assertEqual", {"a": [torch.ones(2), 1.0]}, {"a": (torch.ones(2).half(), 1 + 1e-6)}, True),
        ("assertEqual", torch.ones(2), torch.tensor([1, 1.001]), False),
        ("assertEqual", torch.Size([2]), (2, 1), False),
        ("assertEqual", "ab", "ac", False),
        ("assertEqual", np.dtype("float32"), "float32", True),
        ("assertNotEqual", torch.ones(2), torch.ones(2), False),
        ("assertNotEqual", torch.ones(2), torch.zeros(2), True),
    ],
)
def test_comparisons(method, x, y, passes):
    compare = getattr(testcase.TestCase(), method)
    y = y.npu() if isinstance(y, torch.Tensor) else y
    if passes:
        compare(x, y)
    else:
        with pytest.raises(AssertionError):
            compare(x, y)


def test_inputs_come_in_equal_pairs():
    host, card = common_utils.create_dtype_tensor((50,), torch.int64, no_zero=True)
    assert_same(card, host)
    assert host.dtype == torch.int32 and host.all()
    assert all(np.array_equal(*pair) for pair in common_utils.test_2args_broadcast(torch.add))


def test_cann_versions():
    assert all(map(_is_gte_cann_version, ["8.0.T5", "8.2.RC1.alpha002", "9.2.RC3", "9.2.0"]))
    assert not any(map(_is_gte_cann_version, ["9.2.1", "10.0.RC1"]))
