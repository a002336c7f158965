import datasets
import peft
import pytest
import torch
import trl

import torch_npu
from libraries.models import TEXTS, computing_on, language_model, tokenizer


def fine_tune(device, folder, adapter=None, **options):
    """The loss at each step."""
    settings = trl.SFTConfig(
        folder, max_steps=4, per_device_train_batch_size=4, learning_rate=3e-3, logging_steps=1, report_to="none",
        use_cpu=device == "cpu", disable_tqdm=True, **options,
    )  # fmt: skip
    data = datasets.Dataset.from_dict({"text": TEXTS})
    trainer = trl.SFTTrainer(
        language_model(), settings, train_dataset=data, processing_class=tokenizer(), peft_config=adapter
    )
    with computing_on(device):
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_the_losses_are_the_cpus(tmp_path):
    on_npu, on_cpu = (fine_tune(device, tmp_path, bf16=False) for device in ("npu", "cpu"))
    assert on_npu == pytest.approx(on_cpu, abs=1e-3) and on_npu[-1] < on_npu[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": False, "fp16": True, "optim": "adamw_torch"}, {"packing": True, "max_length": 16}],
    ids=["defaults", "fp16", "packing"],
)
def test_the_loss_falls(options, tmp_path):
    losses = fine_tune("npu", tmp_path, **options)
    assert losses[-1] < losses[0]


def test_activation_offloading(tmp_path, monkeypatch):
    # trl looks for this function in torch_npu._C, and the vendor's package leaves it to torch._C.
    monkeypatch.setattr(torch_npu._C, "_storage_Use_Count", torch._C._storage_Use_Count, raising=False)
    offloaded = fine_tune("npu", tmp_path, bf16=False, activation_offloading=True)
    assert offloaded == pytest.approx(fine_tune("cpu", tmp_path, bf16=False), abs=1e-3)


def test_with_lora(tmp_path):
    losses = fine_tune("npu", tmp_path, peft.LoraConfig(task_type="CAUSAL_LM"))
    assert losses[-1] < losses[0]
