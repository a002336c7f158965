"""What level 3, its guard and compiling for the npu cost. Exits with 1 if a limit is missed."""

import argparse
import sys
import warnings

import drynpu

drynpu.activate()

import jobs  # noqa: E402
import torch  # noqa: E402
from timing import ratios  # noqa: E402
from transformers import AutoModelForCausalLM, GPT2Config  # noqa: E402

from drynpu.determinism import guard, native  # noqa: E402

GUARD_CALLS = 20_000


def at_level(level, job):
    def run():
        torch.npu.set_deterministic_level(level)
        with torch.inference_mode():
            job()

    return run


def level_3_over_level_0(model, rounds):
    def generate(batch):
        ids = jobs.tokens(8, "npu", batch)
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
        return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    prompt = jobs.tokens(256, "npu", 1)
    work = {"generate, batch 1": generate(1), "generate, batch 8": generate(8), "prefill": lambda: model(prompt)}
    results = {name: ratios([at_level(0, job), at_level(3, job)], rounds)[0][0] for name, job in work.items()}
    torch.npu.set_deterministic_level(0)
    return results


def guard_microseconds(rounds):
    """The guards of one small function, with and without the level's."""

    def guards_of(function):
        torch.compile(function, backend="eager")(scope["x"])
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
        return lambda: all(entry.guard_manager.check(scope) for _ in range(GUARD_CALLS)) or sys.exit("a guard failed")

    scope = {"x": torch.ones(2, device="npu")}
    guarded, add = guards_of(lambda x: x + 1), guard.add_level_guard
    guard.add_level_guard = lambda guards: None
    unguarded = guards_of(lambda x: x + 2)
    guard.add_level_guard = add
    (ratio,), seconds = ratios([unguarded, guarded], rounds)
    return (ratio - 1) * seconds / GUARD_CALLS * 1e6


def compiled_step(device):
    model, ids = torch.compile(jobs.llama(128, device)), jobs.tokens(64, device)

    def job():
        model(ids, labels=ids).loss.backward()
        model.zero_grad()

    return job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--eager-only", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("ignore", "The deterministic level")

    models = {
        "distilgpt2's shape": AutoModelForCausalLM.from_config(GPT2Config(n_layer=6)).npu(),
        "Llama, hidden 512": jobs.llama(512, "npu"),
        "Llama, hidden 64": jobs.llama(64, "npu"),
    }
    rows = [
        (f"level 3 / level 0: {name}, {job}", ratio, 1.35)
        for name, model in models.items()
        for job, ratio in level_3_over_level_0(model.eval(), options.rounds).items()
    ]
    if not options.eager_only:
        rows.append(("guard, microseconds a call", guard_microseconds(options.rounds), 1))
        (ratio,), _ = ratios([compiled_step("cpu"), compiled_step("npu")], 4 * options.rounds)
        rows.append(("compiled step, npu / cpu", ratio, 1.15))

    print(f"torch {torch.__version__}, {native.instruction_set()}, {options.threads} thread(s)")
    for name, value, limit in rows:
        print(f"{name:58}{value:6.2f}  limit {limit:.2f}{'  MISSED' if value > limit else ''}")
    sys.exit(any(value > limit for _, value, limit in rows))


if __name__ == "__main__":
    main()
