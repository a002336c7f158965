import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torch_npu
from helpers import assert_same
from torch_npu.utils import collect_env


def test_collect_env_says_that_there_is_no_card(capsys):
    runpy.run_path(collect_env.__file__, run_name="__main__")
    report = capsys.readouterr().out
    assert "This is drynpu" in report and "no Ascend card" in report and "2 x Ascend910B3" in report
    assert f"PyTorch version: {torch.__version__}" in report and f"{torch.version.cann} (simulated)" in report


def test_versions_and_paths():
    assert collect_env.get_cann_version() == torch_npu.utils.get_cann_version() == torch.version.cann
    assert collect_env.get_torch_npu_version() == torch_npu.__version__
    assert Path(collect_env.get_torch_npu_install_path(), "torch_npu").samefile(torch_npu.__path__[0])
    with pytest.raises(RuntimeError, match="does not exist"):
        collect_env.check_directory_path_readable("no/such/folder")


def test_save_async_keeps_the_values_at_the_call(tmp_path):
    weight = torch.ones(3, device="npu")
    torch_npu.utils.save_async({"weight": weight}, tmp_path / "model.pt")
    weight.zero_()
    assert_same(torch.load(tmp_path / "model.pt")["weight"], torch.ones(3))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds threads")
def test_thread_affinity_is_set_and_reset():
    allowed = os.sched_getaffinity(0)
    torch_npu.utils.set_thread_affinity([[min(allowed)] * 2, [10**6, 10**6 + 3]])
    bound = os.sched_getaffinity(0)
    torch_npu.utils.reset_thread_affinity()
    assert bound == {min(allowed)} and os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("cores", [[], [3, 1], [-1, 2], (0, 1), [[0, 1], 2], "0-3"])
def test_a_bad_core_range_is_refused(cores):
    with pytest.raises(ValueError, match="Invalid core range"):
        torch_npu.utils.set_thread_affinity(cores)
