"""Several cards through accelerate and transformers."""

import json

import pytest

from helpers import ROOT

STEPS = 4
FSDP2 = ["--use_fsdp", "--fsdp_version", 2, "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"]


def finetune(launcher, name, *command):
    """The output, and each step's loss. Offline, the example trains its small random model."""
    folder = launcher.folder / name
    example = [ROOT / "examples/finetune.py", "--steps", STEPS, "--no-dropout", "--output", folder]
    output = launcher.finish(launcher.start(2, *command, *example))
    assert "Training on npu:0" in output and "the resumed run reproduced it" in output
    state = json.loads((folder / f"checkpoint-{STEPS}/trainer_state.json").read_text())
    return output, [entry["loss"] for entry in state["log_history"]]


@pytest.mark.slow
def test_accelerate_launch_of_the_example_equals_one_process(launcher):
    _, expected = finetune(launcher, "alone")
    launch = ["accelerate", "launch", "--num_processes", 2]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", launcher.port]
    for name, flags in (("ddp", ["--multi_gpu"]), ("fsdp2", FSDP2)):
        output, losses = finetune(launcher, name, *launch, *flags)
        assert "one of 2 processes" in output
        assert len(losses) == STEPS and losses == pytest.approx(expected, rel=1e-4)
    assert (launcher.folder / f"fsdp2/checkpoint-{STEPS}/pytorch_model_fsdp_0/__1_0.distcp").exists()


@pytest.mark.slow
def test_device_map_spreads_a_model_over_two_small_cards(launcher):
    launcher.finish(launcher.start(2, "--memory", "24MiB", "device_map.py"))
