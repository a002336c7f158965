"""The jobs that the benchmarks time. Each takes a device and returns a function that runs it once."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

BATCH = 4
VOCABULARY = 1000


def llama(hidden, device):
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=4,
        num_attention_heads=4,
        vocab_size=VOCABULARY,
        pad_token_id=0,
    )
    return LlamaForCausalLM(config).to(device)


def tokens(length, device, batch=BATCH):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)


def add(device):
    left, right = torch.ones(8, device=device), torch.ones(8, device=device)

    def job():
        for _ in range(5000):
            left + right

    return job


def product(device):
    matrix = torch.ones(4, 4, device=device)

    def job():
        for _ in range(5000):
            torch.mm(matrix, matrix)

    return job


def step(hidden, length, device):
    """Forward, backward and AdamW, each device with torch's defaults for it."""
    model, ids = llama(hidden, device), tokens(length, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def job():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return job


def generate(device):
    model, ids = llama(64, device).eval(), tokens(8, device)
    return lambda: model.generate(ids, min_new_tokens=16, max_new_tokens=16, do_sample=False)
