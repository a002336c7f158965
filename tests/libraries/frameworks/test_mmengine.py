import json

IN_TORCH = ["SGD", "Adam", "AdamW", "Adadelta", "RMSprop"]
THE_VENDORS_ALONE = ["Lamb", "AdamP", "BertAdam", "RMSpropTF"]


def test_the_runner_with_each_fused_optimizer(framework):
    fused = [f"NpuFused{name}" for name in (*IN_TORCH, *THE_VENDORS_ALONE, "SGD+amp")]
    on_npu = json.loads(framework.on_npu("python", "@train_mmengine.py", *fused).stdout.splitlines()[-1])
    on_cpu = json.loads(framework.on_cpu("python", "@train_mmengine.py", *IN_TORCH).stdout.splitlines()[-1])
    for name in IN_TORCH:
        framework.assert_losses_match(f"mmengine, NpuFused{name}", on_npu[f"NpuFused{name}"], on_cpu[name], 1e-4)
    framework.assert_losses_match("mmengine, float16", on_npu["NpuFusedSGD+amp"], on_cpu["SGD"], 5e-3)
    for name in THE_VENDORS_ALONE:
        assert on_npu[f"NpuFused{name}"][-1] < on_npu[f"NpuFused{name}"][0]
