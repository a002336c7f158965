import peft
import pytest
import torch

from helpers import assert_same
from libraries.models import CLOSE, TEXTS, language_model, on_both, tokenizer

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM"),
    "dora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def batch(device):
    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt").to(device)
    return {**inputs, "labels": inputs["input_ids"]}


def train(adapter, device):
    model = peft.get_peft_model(language_model(), ADAPTERS[adapter]()).to(device)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for _ in range(3):
        losses.append(model(**batch(device)).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, torch.stack(losses).detach()


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_learns_as_on_the_cpu(adapter):
    on_npu, on_cpu = on_both(lambda device: train(adapter, device)[1])
    assert_same(on_npu, on_cpu, **CLOSE)
    assert on_npu[-1] < on_npu[0]


def test_an_adapter_is_saved_loaded_and_merged(tmp_path):
    model, _ = train("lora", "npu")
    model.save_pretrained(tmp_path)
    assert {weight.device.type for weight in peft.load_peft_weights(str(tmp_path)).values()} == {"npu"}
    merged = peft.PeftModel.from_pretrained(language_model().to("npu"), tmp_path).merge_and_unload()
    assert_same(merged(**batch("npu")).logits, model(**batch("npu")).logits.cpu(), rtol=1e-4, atol=1e-4)
