import json
import re

import pytest

from helpers import ROOT

HOST = {"device": "cpu", "pin_memory": True}
BUCKETS = {"reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
STAGES = {
    "ZeRO-2": {"stage": 2},
    "ZeRO-3": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "ZeRO-2 offloaded": {"stage": 2, "offload_optimizer": HOST},
    "ZeRO-3 offloaded": {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST},
}
PRECISIONS = {
    "float32": ({}, 1e-4),
    "bfloat16": ({"bf16": {"enabled": True}}, 3e-2),
    "float16": ({"fp16": {"enabled": True, "initial_scale_power": 8}}, 1e-2),
}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_stage_matches_zero_0_in_float32_across_a_save_and_a_load(framework, precision):
    options, tolerance = PRECISIONS[precision]
    configs = {name: {"zero_optimization": {**stage, **BUCKETS}, **options} for name, stage in STAGES.items()}
    # In half precision, ZeRO-0 takes a shorter first step than the other stages do, on a plain CPU too.
    configs["ZeRO-0 unbroken"] = {}
    program = ["@train_deepspeed.py", framework.tiny_model("dense"), json.dumps(configs)]
    framework.on_npu(*framework.torchrun(2), *program, devices=2)
    results = json.loads((framework.folder / "results.json").read_text())
    expected = results.pop("ZeRO-0 unbroken")["losses"]
    for name, result in results.items():
        assert result["optimizer"] == ("DeepSpeedCPUAdam" if "offloaded" in name else "FusedAdam")
        framework.assert_losses_match(f"DeepSpeed, {name}, {precision}", result["losses"], expected, tolerance)


@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_a_rank_alone_has_the_peak_that_it_has_with_the_other(framework, stage):
    job = ROOT / "tests/shapes/ranks.py", stage
    both = framework.on_npu(*framework.torchrun(2), *job, devices=2)
    alone = framework.on_cpu("drynpu", "run", "--as-rank", "1/2", "python", *job)
    expected, found = (int(re.search(rf'"{stage}": (\d+)', done.stdout)[1]) for done in (both, alone))
    print(f"\nDeepSpeed, {stage}: a peak of {expected} bytes with the other rank, and {found} alone")
    assert found == pytest.approx(expected, rel=0.02)
