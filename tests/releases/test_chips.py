import re

import pytest

from drynpu import DrynpuError
from drynpu.ascend.chips import CHIPS, find_chip
from drynpu.ascend.support import find_family
from helpers import dry_run


def test_the_a3_family():
    assert [chip.soc_version for chip in CHIPS if find_family(chip.model) == "A3"] == list(range(250, 257))
    assert find_chip("ascend910-9392").name == "Ascend910_9392"
    with pytest.raises(DrynpuError, match="a family.*910_9392"):
        find_chip("A3")


def test_an_a3_in_torch_and_outside_it():
    program = """
        import acl, subprocess, pytest, torch, torch_npu
        from torch_npu.testing.common_utils import SupportedDevices
        assert torch.npu.get_device_name() == acl.get_soc_name() == "Ascend910_9392"
        assert (torch.npu.utils.get_soc_version(), torch.npu.mem_get_info()[1] >> 20) == (251, 62740)
        assert SupportedDevices(["Ascend910_93"])(lambda: (torch.ones(1, device="npu:2") + 1).item())() == 2
        with pytest.raises(NotImplementedError, match="the Ascend 950, not on the Ascend910_9392"):
            torch_npu.npu_dynamic_mx_quant()
        with pytest.raises(AttributeError, match="not implemented in drynpu"):
            torch_npu.npu_alltoallv_gmm
        subprocess.run("npu-smi info && npu-smi info -m && npu-smi info -t board -i 0 -c 1", shell=True, check=True)
    """
    shown = dry_run(program, "--chip", "910_9392", "--devices", "3").stdout
    assert re.findall(r"^\| (\d) +Ascend910 .*\n\| (\d) +(\d) ", shown, re.M) == list(map(tuple, ["000", "011", "102"]))
    assert re.findall(r"^\t(\d) +(\d) +(\d) +\d +Ascend910$", shown, re.M) == list(map(tuple, ["000", "011", "102"]))
    assert re.search(r"NPU Name +: 9392\n\tChip Name +: Ascend910\n", shown) and "Chip Type" not in shown
