"""Saves a random Qwen3 with a tokenizer of bytes, and eight conversations: tiny_model.py (dense | moe) FOLDER"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config, Qwen3MoeConfig

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
kind, folder = sys.argv[1], Path(sys.argv[2])

alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
of_bytes = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
of_bytes.pre_tokenizer, of_bytes.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
of_bytes.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=of_bytes, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
)
tokenizer.save_pretrained(folder)

sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": tokenizer.eos_token_id}
sizes["initializer_range"] = 0.1  # large enough for a wrong operator to move the loss
# No matrix of an expert is square: ms-swift tells their layout from their shape.
experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
torch.manual_seed(0)
config = Qwen3MoeConfig(**sizes, **experts) if kind == "moe" else Qwen3Config(**sizes)
AutoModelForCausalLM.from_config(config).save_pretrained(folder)

pairs = ((f"What is {n} and {n}?", f"It is {2 * n}{'!' * n}") for n in range(8))
talks = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in pairs]
(folder.parent / "talks.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in talks))
