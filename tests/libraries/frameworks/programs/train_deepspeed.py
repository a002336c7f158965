"""Trains a model with each configuration in a JSON object, and prints the losses: train_deepspeed.py MODEL JSON

After three steps it saves. A new engine then loads, and takes the other three.
"""

import json
import sys

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

deepspeed.init_distributed()
assert dist.get_backend() == "hccl"
TOKENS = torch.randint(256, (4, 24), generator=torch.Generator().manual_seed(0)).chunk(2)[dist.get_rank()]


def start(config):
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
    optimizer = {"type": "AdamW", "params": {"lr": 1e-3}}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0, "optimizer": optimizer, **config}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def step(engine):
    tokens = TOKENS.to(engine.device)
    loss = engine(input_ids=tokens, labels=tokens).loss
    assert loss.device.type == "npu"
    engine.backward(loss)
    engine.step()
    return loss.item()


def train(name, config):
    engine = start(config)
    losses = [step(engine) for _ in range(3)]
    if not name.endswith("unbroken"):
        engine.save_checkpoint(name)
        dist.barrier()
        engine = start(config)
        assert engine.load_checkpoint(name)[0]
    return {"losses": losses + [step(engine) for _ in range(3)], "optimizer": type(engine.basic_optimizer).__name__}


results = {name: train(name, config) for name, config in json.loads(sys.argv[2]).items()}
if dist.get_rank() == 0:
    with open("results.json", "w") as file:
        json.dump(results, file)
dist.destroy_process_group()
