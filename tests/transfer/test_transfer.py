import re
from pathlib import Path

import pytest
import torch

import torch_npu
from drynpu.npu import transfer
from helpers import DRYNPU, run


def test_a_transferred_process(tmp_path):
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'base'}"]
    checks = Path(__file__).with_name("transferred.py")
    output = run(*DRYNPU, "run", "--devices", 2, "-m", "pytest", *options, checks, cwd=tmp_path).stdout
    assert re.search(r"^\d+ passed", output, re.MULTILINE) and "skipped" not in output.splitlines()[-1]


def test_the_switch_takes_only_0_or_1(monkeypatch):
    monkeypatch.setenv("TORCH_TRANSFER_TO_NPU", "true")
    with pytest.raises(ValueError, match="Invalid value for TORCH_TRANSFER_TO_NPU: 'true'"):
        transfer.follow_environment()


def test_looking_for_it_does_not_apply_it():
    assert not hasattr(torch_npu.contrib, "transfer_to_npu") and not torch.ones(1, device="npu").is_cuda
