import json

import pytest

RECIPE = """--model_type qwen3_moe --template qwen3_nothinking --dataset talks.jsonl --tuner_type lora --lora_dropout 0
--torch_dtype float32 --bf16 false --fp16 false --max_steps 6 --learning_rate 5e-3 --logging_steps 1
--gradient_accumulation_steps 1 --split_dataset_ratio 0 --dataloader_num_workers 0 --add_version false
--check_model false --use_hf true --report_to none"""


def train(framework, start, command, output, *more, batch=8, **options):
    recipe = [*RECIPE.split(), "--model", "moe", "--per_device_train_batch_size", batch, "--output_dir", output]
    start(*command, *recipe, *more, **options)
    [state] = (framework.folder / output).glob("checkpoint-*/trainer_state.json")
    return [entry["loss"] for entry in json.loads(state.read_text())["log_history"] if "loss" in entry]


# LoRA's first matrices are drawn on the model's device, and the card's generator is not the CPU's.
SAME_START = ["--adapters", "first/checkpoint-1"]


@pytest.fixture(scope="module")
def on_cpu(framework):
    framework.tiny_model("moe")
    train(framework, framework.on_cpu, ["swift", "sft"], "first", "--max_steps", 1)
    return train(framework, framework.on_cpu, ["swift", "sft"], "cpu", *SAME_START)


def test_lora_on_a_mixture_of_experts(framework, on_cpu):
    on_npu = train(framework, framework.on_npu, ["swift", "sft"], "one", *SAME_START)
    framework.assert_losses_match("ms-swift, one card", on_npu, on_cpu, 1e-3)


def test_zero_3_on_two_cards(framework, on_cpu):
    command = [*framework.torchrun(2), "-m", "swift.cli.sft"]
    on_npu = train(framework, framework.on_npu, command, "two", *SAME_START, "--deepspeed", "zero3", batch=4, devices=2)
    framework.assert_losses_match("ms-swift, ZeRO-3 on two cards", on_npu, on_cpu, 1e-3)
