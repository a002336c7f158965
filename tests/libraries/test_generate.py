"""transformers' `generate`, with each cache and each way to decode."""

import pytest
import torch
import transformers

from helpers import assert_same
from libraries.models import TEXTS, language_model, on_both, tokenizer

SLIDING = {"family": "mistral", "sliding_window": 4}
EXPERTS = {"family": "mixtral", "num_local_experts": 4}


def generate(device, model=None, texts=TEXTS, **options):
    inputs = tokenizer()(texts, padding=True, return_tensors="pt").to(device)
    return language_model(**model or {}).to(device).generate(**inputs, min_new_tokens=8, max_new_tokens=8, **options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param({}, {"use_cache": False}, id="no cache"),
        pytest.param({}, {"cache_implementation": "dynamic"}, id="dynamic"),
        pytest.param({}, {"cache_implementation": "static"}, id="static"),
        pytest.param(SLIDING, {}, id="sliding"),
        pytest.param(SLIDING, {"cache_implementation": "static"}, id="static sliding"),
        pytest.param(EXPERTS, {}, id="experts"),
        pytest.param({"attn_implementation": "eager"}, {}, id="eager attention"),
        pytest.param({}, {"num_beams": 3, "num_return_sequences": 2}, id="beams"),
        pytest.param({}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, id="penalties"),
        pytest.param({}, {"texts": TEXTS[:1], "prompt_lookup_num_tokens": 3}, id="prompt lookup"),
    ],
)
def test_the_tokens_are_the_cpus(model, options):
    assert_same(*on_both(lambda device: generate(device, model, **options)))


@pytest.mark.parametrize("cache", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache(cache, monkeypatch):
    # transformers asks torch.cuda for the stream on any device, which fails on the card as well.
    with pytest.raises((AssertionError, RuntimeError, ValueError), match="(?i)cuda|nvidia"):
        generate("npu", cache_implementation=cache)
    monkeypatch.setattr(torch.cuda, "default_stream", torch.npu.default_stream)
    assert_same(generate("npu", cache_implementation=cache), generate("cpu"))


def test_an_assistant_changes_no_token():
    assistant = language_model(seed=1).to("npu")
    assert_same(generate("npu", texts=TEXTS[:1], assistant_model=assistant), generate("cpu", texts=TEXTS[:1]))


@pytest.mark.parametrize("beams", [1, 2])
def test_sampling_follows_the_cards_seed(beams):
    model = language_model().to("npu")
    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt").to("npu")

    def sample(seed):
        torch.npu.manual_seed(seed)
        return model.generate(**inputs, do_sample=True, top_k=8, top_p=0.95, num_beams=beams, max_new_tokens=8)

    assert sample(1).device.type == "npu"
    assert sample(1).tolist() == sample(1).tolist() != sample(2).tolist()


def test_sampling_from_one_candidate_is_greedy():
    assert_same(generate("npu", do_sample=True, top_k=1), generate("cpu"))


def test_an_encoder_and_a_decoder():
    def transcribe(device):
        config = transformers.WhisperConfig(
            vocab_size=32, d_model=24, encoder_layers=1, decoder_layers=1, max_source_positions=20, init_std=0.3,
            pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None,
        )  # fmt: skip
        model = transformers.WhisperForConditionalGeneration(config).eval().to(device)
        return model.generate(torch.randn(2, 80, 40).to(device), max_new_tokens=6, num_beams=2)

    assert_same(*on_both(transcribe))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flash_attention_through_the_vendors_operator(dtype):
    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt")
    expected = language_model().to(dtype).float()(**inputs).logits[:, -1]
    model = language_model().to("npu", dtype)
    model.set_attn_implementation("flash_attention_2")
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    first = model.generate(**inputs.to("npu"), **options).logits[0]
    assert model.config._attn_implementation == "flash_attention_2"
    assert_same(first, expected, rtol=0, atol=40 * torch.finfo(dtype).eps)
