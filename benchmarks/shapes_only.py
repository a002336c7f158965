"""Two training steps of real-size Llamas with shapes only, beside torch's FakeTensor with its memory tracker.

Each is a process of its own, timed from start to exit. Exits with 1 if a limit is missed.
"""

import argparse
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "pretrain.py"
JOBS = {"7b": (0, 20), "70b": (64, 60)}  # the ranks, and the most seconds
MOST_GIB = 2
STEPS = 2


def train_on_fake_tensors(size):
    """The example's own model and step, on the CPU, since fake tensors need no card."""
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed._tools.mem_tracker import MemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    example, ranks, mesh = runpy.run_path(str(EXAMPLE)), JOBS[size][0], None
    if ranks:
        torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        mesh = torch.distributed.init_device_mesh("cpu", (ranks,))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = example["make_model"](size, mesh)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        tracker = FSDPMemTracker(model, optimizer) if mesh else MemTracker()
        if not mesh:
            tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(STEPS):
                example["train_step"](model, optimizer, torch.randint(32000, (1, 2048)))
                tracker.reset_mod_stats()


def measure(command, status=0):
    """Seconds, seconds of CPU, and the most GiB that one process held."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        said = process.stderr.read().decode()
        _, ended, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(ended) != status:
        sys.exit(said)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fake", choices=JOBS, help="be the process that trains on fake tensors")
    if size := parser.parse_args().fake:
        return train_on_fake_tensors(size)
    dry_run = ["-m", "drynpu", "run", "--shapes-only", "--keep-going", f"--steps={STEPS}", "--memory=1TiB"]
    measure([*dry_run, sys.executable, "-c", "pass"])  # the libraries are built once
    print(f"{'':22}{'seconds':>9}{'of CPU':>9}{'GiB':>7}{'limit':>8}")
    has_missed = False
    for size, (ranks, limit) in JOBS.items():
        ours = measure([*dry_run, *([f"--as-rank=0/{ranks}"] if ranks else []), str(EXAMPLE), f"--size={size}"])
        fake = measure([__file__, f"--fake={size}"])
        is_missed = ours[0] > min(limit, fake[0]) or ours[2] > MOST_GIB
        has_missed |= is_missed
        for name, (seconds, cpu, gib), end in (
            ("drynpu", ours, f"{limit:6} s{'  MISSED' * is_missed}"),
            ("FakeTensor", fake, ""),
        ):
            print(f"{size + f' of {ranks}' * bool(ranks):10}{name:12}{seconds:9.1f}{cpu:9.1f}{gib:7.2f}{end}")
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
