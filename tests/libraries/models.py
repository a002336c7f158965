"""Tiny random models, and the means to compare a run on the device with one on the CPU."""

import os
from contextlib import contextmanager

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [
    "<pad>",
    "<unk>",
    "<eos>",
    "<mask>",
    *["the", "a", "cat", "dog", "bird", "sat", "ran", "sang", "on", "in", "under", "mat", "park", "tree", "and", "."],
]
TEXTS = ["the cat sat on the mat .", "a dog ran in the park and sat .", "the bird sang .", "a cat ran under a tree ."]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def sources(pretrained):
    """The parameters of a test that takes a tiny model, and under TEST_WITH_MODELS=1 a pretrained one too."""
    return ["tiny", pretrained] if os.environ.get("TEST_WITH_MODELS") else ["tiny"]


def tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "eos", "mask")}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=64, padding_side="left", model_input_names=names, **special
    )


def language_model(family="llama", seed=0, **options):
    torch.manual_seed(seed)
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
    # Wide weights, so that the next token depends on the context.
    config = transformers.AutoConfig.for_model(
        family, **SIZES, **tokens, num_key_value_heads=2, initializer_range=0.3, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def bert(head=transformers.AutoModel):
    return head.from_config(transformers.BertConfig(**SIZES, vocab_size=len(WORDS), initializer_range=0.3)).eval()


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@contextmanager
def computing_on(device):
    """Fails unless linear layers ran, and all on this device."""
    seen = set()

    def note(module, _inputs, output):
        if isinstance(module, torch.nn.Linear):
            seen.add(output.device.type)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield
    assert seen == {device}


def on_both(compute):
    """`compute(device)` on npu and on the CPU, from the same seed."""
    results = []
    for device in ("npu", "cpu"):
        torch.manual_seed(0)
        with computing_on(device):
            results.append(compute(device))
    return results
