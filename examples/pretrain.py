"""Trains a Llama of real size on random tokens, on one card, or with FSDP2 under torchrun.

It is written for the cards, and needs more memory than most hosts have. To learn whether it fits:

    drynpu run --shapes-only --steps 2 --keep-going examples/pretrain.py
    drynpu run --as-rank 0/8 --steps 2 examples/pretrain.py
    drynpu run --as-rank 0/64 --steps 2 examples/pretrain.py --size 70b
"""

import argparse
import os

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

SIZES = {
    "7b": {},
    "70b": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}


def make_model(size, mesh=None):
    """With a mesh it is sharded, and keeps its weights in float32."""
    config = LlamaConfig(**SIZES[size], use_cache=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if mesh else torch.bfloat16)
    for module in [*model.model.layers, model] if mesh else ():
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model.train()


def train_step(model, optimizer, tokens):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="7b")
    parser.add_argument("--length", type=int, default=2048)
    options = parser.parse_args()

    if ranks := int(os.environ.get("WORLD_SIZE", 0)):
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        model = make_model(options.size, torch.distributed.init_device_mesh("npu", (ranks,)))
    else:
        model = make_model(options.size).to("npu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(1, 1001):
        tokens = torch.randint(model.config.vocab_size, (1, options.length), device="npu")
        print(f"step {step}: loss {train_step(model, optimizer, tokens).item():.3f}")


if __name__ == "__main__":
    main()
