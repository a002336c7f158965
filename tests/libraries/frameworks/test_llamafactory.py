import json
import shutil

import pytest

TAGS = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
DATASET = {"file_name": "talks.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": TAGS}
RECIPE = {
    **{"stage": "sft", "do_train": True, "finetuning_type": "lora", "lora_target": "all", "template": "qwen3_nothink"},
    **{"dataset": "talks", "dataset_dir": ".", "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1},
    **{"max_steps": 6, "learning_rate": 5e-3, "logging_steps": 1, "report_to": "none", "overwrite_output_dir": True},
    # LoRA's first matrices are drawn on the model's device, and the card's generator is not the CPU's.
    **{"adapter_name_or_path": "adapter", "output_dir": "out"},
}
FUSED = {"use_v1_kernels": True, "flash_attn": "fa2", "bf16": True}


def train(framework, start, *command, **options):
    (framework.folder / "recipe.yaml").write_text(json.dumps({**RECIPE, **options}))
    start(*command, "train", "recipe.yaml")
    state = json.loads((framework.folder / options.get("output_dir", "out") / "trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_lora_with_the_fused_kernels(framework, kind):
    (framework.folder / "dataset_info.json").write_text(json.dumps({"talks": DATASET}))
    model = {"model_name_or_path": str(framework.tiny_model(kind))}
    first = {"adapter_name_or_path": None, "output_dir": "adapter", "max_steps": 1}
    train(framework, framework.on_cpu, "llamafactory-cli", **model, **first)
    on_cpu = train(framework, framework.on_cpu, "llamafactory-cli", **model)
    on_npu = train(framework, framework.on_npu, "python", "@count_operators.py", "llamafactory.cli", **model, **FUSED)
    framework.assert_losses_match(f"LlamaFactory, {kind}, bfloat16", on_npu, on_cpu, 3e-2)
    called = json.loads((framework.folder / "operators.json").read_text())
    print(*called)
    assert {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu", "npu_fusion_attention"} <= set(called)
    assert ("npu_grouped_matmul" in called) == (kind == "moe")
    on_npu = train(framework, framework.on_npu, "llamafactory-cli", **model, use_v1_kernels=kind == "dense")
    framework.assert_losses_match(f"LlamaFactory, {kind}, float32", on_npu, on_cpu, 1e-3)


QWEN_7B = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "vocab_size": 152064, "dtype": "bfloat16"}
QWEN_7B |= {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}


@pytest.mark.parametrize(("tuning", "verdict"), [("lora", "fits"), ("full", "does not fit")])
def test_a_recipe_for_7b_gets_its_answer(framework, tuning, verdict):
    folder, config = framework.folder, framework.folder / f"config-{tuning}"
    shutil.copytree(framework.tiny_model("dense"), config, ignore=shutil.ignore_patterns("*.safetensors"))
    (config / "config.json").write_text(json.dumps(QWEN_7B))
    framework.on_cpu("drynpu", "weights", config, "-o", f"7b-{tuning}")
    (folder / "dataset_info.json").write_text(json.dumps({"talks": DATASET}))
    recipe = {**RECIPE, "model_name_or_path": f"7b-{tuning}", "finetuning_type": tuning, "bf16": True}
    (folder / "7b.yaml").write_text(json.dumps({**recipe, "adapter_name_or_path": None, "output_dir": tuning}))
    flags = "--shapes-only", "--steps", 2, "--keep-going", "--report", "fit.json"
    done = framework.on_cpu("drynpu", "run", *flags, "llamafactory-cli", "train", "7b.yaml", status=tuning == "full")
    print("", done.stderr.splitlines()[-1], sep="\n")
    report = json.loads((folder / "fit.json").read_text())
    assert report["fit"]["verdict"] == verdict and report["memory"][0]["parts"]["parameters"] > 14 * 2**30
