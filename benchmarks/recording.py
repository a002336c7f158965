"""What a whole recording costs to make and to follow, with a dry run as the card. Exits with 1 if a limit is missed."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from drynpu.native_build import device_library
from drynpu.recording import file
from drynpu.recording.outcomes import BAD_PARAMETER, RAN, REFUSED

DRYNPU = [sys.executable, "-m", "drynpu"]
HERE = Path(__file__).parent
OVERHEAD = """
import json, overhead, torch
torch.set_num_threads(1)
rows = {name: [overhead.time_over_cpu(job, overhead.ROUNDS), limit] for name, (job, limit) in overhead.JOBS.items()}
print(json.dumps(rows | {"warm start, seconds": [overhead.warm_start_seconds(), 0.3]}))
"""


def seconds_of(*arguments):
    """By the clock, and of CPU time."""
    before = os.times()
    subprocess.run([*DRYNPU, *map(str, arguments)], check=True)
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[2:4]) - sum(before[2:4])


def far_from_ours(path):
    """Our own answers would give a layer with no row. This card computes all in float64, and nothing in int16."""
    recording = file.read(path)
    for trial in recording.outcomes:
        if trial.dtype == "float64":
            recording.outcomes[trial] = {"outcome": RAN}
        elif trial.dtype == "int16" and not trial.operator.startswith(("empty", "copy_")):
            recording.outcomes[trial] = {"outcome": REFUSED, "code": BAD_PARAMETER}
    path.write_text(recording.text())
    return recording


def overhead(*flags):
    command = [*DRYNPU, "run", *flags, sys.executable, "-c", OVERHEAD]
    return json.loads(subprocess.run(command, cwd=HERE, capture_output=True, check=True).stdout)


def main():
    device_library().ensure_built()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "whole.json")
        times = {"record every operator": seconds_of("run", *DRYNPU, "record", "-o", path)}
        times["compare, finding no difference"] = seconds_of("record", "--compare", path)
        megabytes, recording = path.stat().st_size / 1e6, far_from_ours(path)
        # A file that the cache has not seen.
        path.write_text(path.read_text().replace("{", f'{{"folder": {json.dumps(Path(folder).name)},', 1))
        times["first run with the recording"] = seconds_of("run", "--recording", path, "true")
        plain, followed = overhead(), overhead("--recording", path)

    print(f"{len(recording.operators())} overloads, {len(recording.outcomes)} calls, {megabytes:.1f} MB")
    print(f"{'seconds':32}{'clock':>8}{'CPU':>8}{'limit':>8}")
    for name, (clock, cpu) in times.items():
        print(f"{name:32}{clock:8.0f}{cpu:8.0f}{'600' if name.startswith('record') else '':>8}")
    print(f"{'npu over cpu':32}{'without':>8}{'with':>8}{'limit':>8}")
    for name, (value, limit) in followed.items():
        print(f"{name:32}{plain[name][0]:8.2f}{value:8.2f}{limit:8.2f}{'  MISSED' if value > limit else ''}")
    sys.exit(times["record every operator"][0] > 600 or any(value > limit for value, limit in followed.values()))


if __name__ == "__main__":
    main()
