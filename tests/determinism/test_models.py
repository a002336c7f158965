import os

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import drynpu

CONFIGS = {
    "gpt2": GPT2Config(vocab_size=999, n_embd=200, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0),
    "llama": LlamaConfig(
        vocab_size=999,
        hidden_size=200,
        intermediate_size=333,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
}


def load(name, dtype=torch.float32):
    if name == "gpt2" and os.environ.get("TEST_WITH_MODELS"):
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to("npu", dtype).eval()
    return AutoModelForCausalLM.from_config(CONFIGS[name]).to("npu", dtype).eval()


@pytest.mark.filterwarnings("error:drynpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_rows_logits_do_not_depend_on_the_batch_or_the_threads(name, dtype, level):
    model, tokens = load(name, dtype), torch.randint(999, (8, 13)).npu()
    level(3)
    rows = []
    for size, threads in ((1, 1), (1, 3), (3, 2), (8, 1), (8, 4)):
        torch.set_num_threads(threads)
        with torch.inference_mode():
            rows.append([model(tokens[-size:], logits_to_keep=keep).logits[-1] for keep in (0, 1)])
    assert rows[0][0].is_npu
    torch.testing.assert_close(rows, [rows[0]] * len(rows), rtol=0, atol=0)


def test_check_invariance_on_a_model(level):
    model, batch = load("llama"), {"input_ids": torch.randint(999, (4, 1)).npu()}
    found = drynpu.check_invariance(model, batch)
    assert not found and found.module.startswith("model.layers.0.") and found.operator in str(found)
    level(3)
    assert drynpu.check_invariance(model, batch)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_check_invariance_names_a_module_that_mixes_samples(device):
    class Centre(torch.nn.Module):
        def forward(self, values):
            return values - values.amax(0, keepdim=True)

    model = torch.nn.Sequential(torch.nn.ReLU(), Centre(), torch.nn.ReLU6(), torch.nn.Identity())
    found = drynpu.check_invariance(lambda x: model[:2](x), torch.rand(3, 5, device=device))
    assert (bool(found), found.module, found.operator) == (False, "1 (Centre)", "aten.amax")


@pytest.mark.parametrize(
    ("fn", "batch"),
    [(torch.neg, torch.ones(1, 2)), (torch.add, (torch.ones(2), torch.ones(3))), (torch.sum, torch.ones(2))],
)
def test_check_invariance_refuses_what_it_cannot_compare(fn, batch):
    with pytest.raises(ValueError, match="check_invariance needs"):
        drynpu.check_invariance(fn, batch)
