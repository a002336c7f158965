import json
import re
from pathlib import Path

import torch

from helpers import DRYNPU, run

LINES = Path(__file__).with_name("traps.txt").read_text().splitlines()
if torch.__version__ >= "2.14":  # where the plain question is about the accelerator, and so no trap
    LINES = [re.sub(r"not (torch.is_autocast_enabled\(\))  # cuda-api", r"\1", line) for line in LINES]


def test_each_trap_is_a_finding_at_its_line(tmp_path):
    wrapped = [
        f"pytest.raises(Exception, lambda: {line.partition('  #')[0]})" if line[-1] == "!" else line for line in LINES
    ]
    (tmp_path / "job.py").write_text("\n".join(["import pytest", *wrapped[1:]]))
    env = {"CUDA_VISIBLE_DEVICES": 1, "NCCL_VERSION": 2, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    run(*DRYNPU, "run", "--report", "report.json", "job.py", cwd=tmp_path, env=env)
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    comments = [(number, re.search(r"  # ([a-z-]+)!?$", line)) for number, line in enumerate(LINES, 1)]
    assert sorted((one["line"], one["rule"]) for one in findings) == [(n, rule[1]) for n, rule in comments if rule]
