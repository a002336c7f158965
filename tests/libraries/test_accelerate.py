import accelerate
import pytest
import torch
import transformers

from helpers import assert_same
from libraries.models import CLOSE, TEXTS, computing_on, language_model, saved, tokenizer


def train(accelerator):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
    data = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4, pin_memory=True)
    model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), data)
    losses = []
    for rows in data:
        with accelerator.accumulate(model):
            losses.append((model(rows) - rows[:, :1] / 4).square().mean())
            accelerator.backward(losses[-1])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    return accelerator.gather(torch.stack(losses).detach())


@pytest.mark.parametrize(("precision", "error"), [("no", 1e-6), ("fp16", 1e-3), ("bf16", 5e-3)])
def test_a_training_loop(precision, error):
    on_cpu = train(accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    assert_same(train(accelerator), on_cpu, rtol=0, atol=error)
    assert (accelerator.scaler is not None) == (precision == "fp16")


def test_a_saved_state_holds_the_cards_generator(tmp_path):
    accelerator = accelerate.Accelerator(mixed_precision="fp16")
    train(accelerator)
    accelerator.save_state(tmp_path)
    expected = torch.rand(4, device=accelerator.device).cpu()
    accelerator.load_state(tmp_path)
    assert_same(torch.rand(4, device=accelerator.device), expected)


def test_the_batch_size_shrinks_until_it_fits():
    @accelerate.find_executable_batch_size(starting_batch_size=100)
    def allocate(gibibytes):
        return len(torch.empty(gibibytes, 2**30, dtype=torch.uint8, device="npu"))

    assert 50 <= allocate() <= 60
    torch.npu.empty_cache()


@pytest.mark.parametrize("places", [(0, 1), (0, "cpu"), (0, "disk")], ids=str)
def test_a_model_spread_over_several_places(places, tmp_path):
    model, inputs = language_model(), tokenizer()(TEXTS[0], return_tensors="pt")
    expected = model(**inputs).logits
    names = "model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"
    device_map = {**dict.fromkeys(names, places[0]), "model.layers.1": places[1]}
    spread = transformers.AutoModelForCausalLM.from_pretrained(
        saved(tmp_path, model), device_map=device_map, offload_folder=tmp_path / "offloaded"
    )
    assert str(spread.model.layers[1].mlp.up_proj.weight.device) == ("npu:1" if places[1] == 1 else "meta")
    with computing_on("npu"):
        assert_same(spread(**inputs.to("npu")).logits, expected, **CLOSE)


def test_an_automatic_device_map_finds_the_cards(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, language_model()), device_map="auto")
    assert {parameter.device.type for parameter in model.parameters()} == {"npu"}
