"""What the npu device costs over plain CPU: time, peak memory and start-up. Exits with 1 if a limit is missed."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from drynpu.ascend.profile import Layer, Profile, Row
from drynpu.findings import spool
from drynpu.native_build import NativeLibrary, device_library

if not spool.find():  # with reporting on, as users have it
    os.execv(sys.executable, [sys.executable, "-m", "drynpu", "run", *sys.argv])

import jobs
import torch
from timing import ratios

from drynpu import core
from drynpu.rules.install import install

PLAIN_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("DRYNPU_", "PYTHONPATH"))
}
HERE = Path(__file__).parent
ROUNDS = 100
JOBS = {  # the job, and the most that npu time over cpu time may be
    "8-element add": (jobs.add, 1.5),
    "Llama step, hidden 64": (partial(jobs.step, 64, 32), 1.2),
    "Llama step, hidden 256": (partial(jobs.step, 256, 128), 1.05),
    "generate": (jobs.generate, 1.2),
}
# VmHWM, because ru_maxrss starts from the parent's.
PEAK_MEMORY = """
import jobs, re
job = jobs.step(256, 128, {device!r})
for _ in range(5):
    job()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
BOOT_TIME = """
import time, torch
start = time.perf_counter()
import torch_npu
torch.ones(1, device="npu")
print(time.perf_counter() - start)
"""


def printed_by(program, environment):
    command = [sys.executable, "-c", program]
    return float(subprocess.run(command, env=environment, cwd=HERE, capture_output=True, check=True).stdout)


def time_over_cpu(make_job, rounds):
    (ratio,), _ = ratios([make_job("cpu"), make_job("npu")], rounds)
    return ratio


def load_rows(count):
    """Pads the profile with rows that no job meets."""
    loaded = sum(map(len, core.profile().rows.values()))
    limited = sorted(name for name, rows in core.profile().rows.items() if any(row.dtypes for row in rows))
    padded = itertools.islice(itertools.cycle(["add.Tensor", "mul.Tensor", *limited]), max(count - loaded, 0))
    add_rows([Row(name, "documented-dtype", "this benchmark", dtypes=("uint16",)) for name in padded])


def add_rows(rows):
    profile = core.profile().under(Layer(rows))
    core.profile = lambda: profile
    install(Profile().under(Layer(rows)))


def noted_over_plain(rounds):
    """A small product before and after a row of ours gives it a note, each timed against the same on the CPU."""
    before = time_over_cpu(jobs.product, rounds)
    add_rows([Row("mm", "documented-dtype", "this benchmark", "self", ("float32",))])
    return time_over_cpu(jobs.product, rounds) / before


def peak_memory_over_cpu():
    on_npu = printed_by(PEAK_MEMORY.format(device="npu"), os.environ)
    return on_npu / printed_by(PEAK_MEMORY.format(device="cpu"), PLAIN_ENVIRONMENT)


def warm_start_seconds():
    return min(printed_by(BOOT_TIME, {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}) for _ in range(3))


def first_build_seconds():
    cache = os.environ["DRYNPU_CACHE_DIR"]
    with tempfile.TemporaryDirectory() as empty:
        os.environ["DRYNPU_CACHE_DIR"] = empty
        start = time.perf_counter()
        device_library().ensure_built()
        os.environ["DRYNPU_CACHE_DIR"] = cache
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--time-only", action="store_true", help="skip the baseline, memory and start-up")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    load_rows(2000)

    rows = {name: [time_over_cpu(job, options.rounds), limit, ""] for name, (job, limit) in JOBS.items()}
    rows["a noted call over a plain"] = [noted_over_plain(options.rounds), 1.5, ""]
    if not options.time_only:
        NativeLibrary("copying", HERE / "copying").load().use_copying_fallback()
        for name, (job, _) in JOBS.items():
            rows[name][2] = f"{time_over_cpu(job, options.rounds // 4 + 1):.2f}"
        rows["peak memory"] = [peak_memory_over_cpu(), 1.1, ""]
        rows["warm start, seconds"] = [warm_start_seconds(), 0.3, ""]
        rows["first build, seconds"] = [first_build_seconds(), 60, ""]

    print(f"torch {torch.__version__}, {options.threads} thread(s), {sum(map(len, core.profile().rows.values()))} rows")
    print(f"{'npu over cpu':26}{'drynpu':>8}{'limit':>8}{'copying':>9}")
    for name, (value, limit, baseline) in rows.items():
        print(f"{name:26}{value:8.2f}{limit:8.2f}{baseline:>9}{'  MISSED' if value > limit else ''}")
    sys.exit(any(value > limit for value, limit, _ in rows.values()))


if __name__ == "__main__":
    main()
