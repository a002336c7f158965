"""A shapes-only run keeps the books of a run with true values."""

import json
from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("jobs.py")
QUICK = ["bfloat16_llama", "unet", "autocast_and_scaler", "fused_attention", "sampling"]
OTHERS = ["eager_attention", "vit", "lora", "checkpointing", "generation", "beams", "lstm"]
EXPERTS = ["experts", "experts_in_a_loop"]


@pytest.mark.parametrize(
    "names",
    [
        QUICK,
        pytest.param(OTHERS + EXPERTS, marks=pytest.mark.slow),
        pytest.param(["compiled", "compiled_llama"], marks=pytest.mark.slow),
    ],
    ids=["quick", "others", "compiled"],
)
def test_the_peak_is_the_full_runs(dry, names):
    full, hollow = dry(JOBS, *names), dry("--shapes-only", JOBS, *names)
    assert hollow.report["shapes_only"] and not full.report["shapes_only"]
    expected, found = json.loads(full.stdout), json.loads(hollow.stdout)
    for name in names:
        print(name, expected[name], found[name])
        assert found[name] == pytest.approx(expected[name], rel=0.01), name
    assert "computed on zeros" not in hollow.stderr
