"""The core counts a repeated note on its own, and the report is the same for it."""

import json

from helpers import DRYNPU, run

JOB = """
import os, torch
x = torch.ones(2, device="npu")
def inner(): return x.lgamma()
for size in range(1, 6):
    x.lgamma()
    torch.ones(size, device="npu").lgamma(), inner()
if not os.fork():
    inner(), inner()
    os._exit(0)
os.wait()
os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"
inner()
"""


def test_each_line_has_its_own_count(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    run(*DRYNPU, "run", "--report", "report.json", "job.py", cwd=tmp_path, status=1)
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert sorted((each["line"], each["rule"], each["count"]) for each in findings) == [
        (4, "host-fallback", 7),
        (4, "host-fallback-disabled", 1),
        (6, "host-fallback", 5),
        (7, "host-fallback", 5),
    ]
