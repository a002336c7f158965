# https://github.com/agentscope-ai/Trinity-RFT/pull/618
# An id list that is not ascending hides every device. Needs two or more devices.
import os
import subprocess
import sys

import torch  # noqa: F401

import torch_npu  # noqa: F401


def test_descending_visible_devices_hide_everything():
    program = "import torch, torch_npu; print(torch.npu.device_count(), torch.npu.is_available())"

    def probe(ids):
        env = dict(os.environ, ASCEND_RT_VISIBLE_DEVICES=ids)
        done = subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=300, check=True
        )
        return done.stdout.splitlines()[-1]

    assert probe("0,1") == "2 True"
    assert probe("1,0") == "0 False"
