import csv
import gzip
import json
from pathlib import Path

import pytest
import torch

from torch_npu.profiler import profile, tensorboard_trace_handler

BLOCK = 4096 + 512  # 1024 floats and the card's padding, rounded up


def rows(name):
    (path,) = Path().glob(f"*_ascend_pt/ASCEND_PROFILER_OUTPUT/{name}")
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_memory_tables_follow_the_cards_allocator():
    x, old = torch.ones(1024, device="npu:1"), torch.ones(1024, device="npu:1")
    with profile(profile_memory=True, on_trace_ready=tensorboard_trace_handler(".")):
        kept = x.sin()
        x.cos()
        del old
        torch.ones(1024)
        allocated = torch.npu.memory_allocated(1)
    blocks = rows("operator_memory.csv")
    assert [(row["Name"], bool(row["Release Time(us)"])) for row in blocks] == [
        ("aten::sin", False),
        ("aten::cos", True),
        ("", True),
    ]
    assert kept.is_npu and {(float(row["Size(KB)"]) * 1024, row["Device Type"]) for row in blocks} == {(BLOCK, "NPU:1")}
    totals = [float(row["Total Allocated(MB)"]) * 2**20 - allocated for row in rows("memory_record.csv")]
    assert totals == [BLOCK, 2 * BLOCK, BLOCK, 0]


def test_the_memory_timeline_in_each_form():
    model, x = torch.nn.Linear(32, 32, bias=False).npu(), torch.ones(1, 32, device="npu")
    with profile(record_shapes=True, profile_memory=True, with_stack=True) as prof:
        model(x).sum().backward()
    for name in ("m.json", "m.json.gz", "m.raw.json.gz", "m.html"):
        prof.export_memory_timeline(name)
    times, sizes = json.loads(Path("m.json").read_text())
    assert times == sorted(times) and sum(sizes[-1]) - sum(sizes[0]) in range(BLOCK, 2 * BLOCK)  # the gradient
    assert json.loads(gzip.decompress(Path("m.json.gz").read_bytes())) == [times, sizes]
    assert BLOCK in [size for _, _, size, _ in json.loads(gzip.decompress(Path("m.raw.json.gz").read_bytes()))]
    prof.export_memory_timeline("other.json", "npu:1")
    assert json.loads(Path("other.json").read_text()) == [[], []]
    assert "<polygon" in Path("m.html").read_text() and "host time" in Path("m.html").read_text()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.autograd.profiler.profile(use_device="npu", profile_memory=True),
        lambda: torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1],
            profile_memory=True,
        ),
    ],
)
def test_torchs_profilers_see_the_cards_memory_and_no_card_time(make, capfd):
    x = torch.ones(1024, device="npu")
    with make() as prof:
        kept = x.sin()
    (sin,) = (event for event in prof.key_averages() if event.key == "aten::sin")
    assert kept.is_npu and (sin.count, sin.device_memory_usage, sin.device_time_total) == (1, BLOCK, 0)
    assert sin.cpu_time_total > 0 and "Exception" not in capfd.readouterr().err
