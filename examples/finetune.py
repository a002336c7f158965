"""Fine-tunes a LoRA on distilgpt2 with the stock Trainer, then resumes the run from its middle.

Nothing here names a device: the Trainer takes the best one that it finds. Under `accelerate launch` or `torchrun`,
the processes share each batch.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

SENTENCES = [
    "The lighthouse keeper winds the clock at dawn and trims the lamp at dusk.",
    "The ferry leaves the harbour at noon and returns before the evening tide.",
    "The baker lights the oven at four and sells the last loaf by ten o'clock.",
    "The night train crosses the river twice before it reaches the mountains.",
]
LENGTH = 12


def load(name):
    """A function that makes the base model, and the sentences as token ids."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        AutoModelForCausalLM.from_pretrained(name)
    except Exception as error:  # the hub's clients have no common base class for "unreachable"
        print(f"Could not download {name} ({type(error).__name__}); training a small random model instead.")
        config = GPT2Config(vocab_size=128, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
        return lambda: GPT2LMHeadModel(config), [list(sentence.encode()) for sentence in SENTENCES]
    return lambda: AutoModelForCausalLM.from_pretrained(name), tokenizer(SENTENCES)["input_ids"]


def train(make_model, token_ids, options, folder, checkpoint=None):
    """The loss of each step."""
    transformers.set_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.05, fan_in_fan_out=True)
    model = get_peft_model(make_model(), lora)
    if options.no_dropout:
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    processes = PartialState()
    trainer = Trainer(
        model=model,
        train_dataset=[{"input_ids": ids[:LENGTH], "labels": ids[:LENGTH]} for ids in token_ids],
        args=TrainingArguments(
            output_dir=folder,
            max_steps=options.steps,
            save_steps=options.steps // 2,
            per_device_train_batch_size=math.ceil(len(token_ids) / processes.num_processes),
            learning_rate=3e-3,
            bf16=options.precision == "bf16",
            fp16=options.precision == "fp16",
            optim="adamw_torch",  # the default is fused, and the card's GradScaler cannot step that in fp16
            logging_steps=1,
            disable_tqdm=True,
            report_to="none",
        ),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    sharing = f", one of {processes.num_processes} processes" if processes.num_processes > 1 else ""
    verb = "Resuming" if checkpoint else "Training"
    processes.print(f"{verb} on {trainer.args.device} in {options.precision}{sharing}", flush=True)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="where to keep the checkpoints (default: nowhere)")
    parser.add_argument(
        "--no-dropout", action="store_true", help="makes the losses the same on any number of processes"
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps has to be at least 2, for the run to have a middle")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    make_model, token_ids = load(options.model)
    processes = PartialState()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or broadcast_object_list([Path(scratch)])[0]
        whole = train(make_model, token_ids, options, folder)
        processes.print(f"Loss: {whole[0]:.4f} at step 1, {whole[-1]:.4f} at step {len(whole)}")
        processes.wait_for_everyone()
        checkpoint = folder / f"checkpoint-{options.steps // 2}"
        resumed = train(make_model, token_ids, options, folder, str(checkpoint))
        processes.print(f"Resumed from {checkpoint.name}: {resumed[-1]:.4f} at step {len(resumed)}")
        processes.wait_for_everyone()  # before the first process removes the folder

    if not whole[-1] < whole[0]:
        sys.exit("The loss did not fall.")
    if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(whole, resumed, strict=True)):
        sys.exit("The resumed run's losses differ from the uninterrupted run's.")
    processes.print("The loss fell, and the resumed run reproduced it.")


if __name__ == "__main__":
    main()
