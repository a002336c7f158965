"""One process, two cards of 24 MiB, and a model of 27 MiB."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=500, hidden_size=256, intermediate_size=768, num_hidden_layers=8, num_attention_heads=4)
reference, folder = LlamaForCausalLM(config).eval(), os.path.join(os.environ["TEST_FOLDER"], "model")
reference.save_pretrained(folder)

model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
assert {str(parameter.device) for parameter in model.parameters()} == {"npu:0", "npu:1"}, model.hf_device_map
tokens = torch.randint(500, (1, 6))
with torch.no_grad():
    torch.testing.assert_close(model(tokens.npu()).logits.cpu(), reference(tokens).logits)
assert model.generate(tokens.npu(), max_new_tokens=4).tolist() == reference.generate(tokens, max_new_tokens=4).tolist()

del model
with pytest.raises(torch.OutOfMemoryError):
    reference.npu()
