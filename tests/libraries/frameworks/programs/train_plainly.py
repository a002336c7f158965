"""What verl's SFT trainer computes, as a loop on the CPU, where verl itself does not run: train_plainly.py MODEL

It also writes the conversations as the parquet file that verl reads.
"""

import json
import sys

import pandas
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

talks = pandas.read_json("talks.jsonl", lines=True)
talks.to_parquet("talks.parquet")
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
samples = []
for messages in talks.messages:
    tokens = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    labels = tokens.clone()
    labels[:, : len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])] = -100
    samples.append({"input_ids": tokens, "labels": labels})
answered = sum((sample["labels"] >= 0).sum() for sample in samples)

optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
for _ in range(6):
    optimizer.zero_grad()
    loss = sum(model(**sample, num_items_in_batch=answered).loss for sample in samples)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.item())
print(json.dumps(losses))
