"""How long `drynpu verify --emit-test` takes for one API, with a warm index. Give --tests the suite of this torch."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TABLE = Path(__file__).parents[1] / "tools" / "verified_apis.tsv"
LIMIT = 30


def timed(*command):
    """Wall seconds, and CPU seconds of all its processes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1, 2), command  # 2 if this torch lacks the API
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", help="without it, only invented calls and examples are timed")
    parser.add_argument("--every", type=int, default=5, help="take every Nth of the held-out APIs")
    options = parser.parse_args()
    rows = [line.split("\t") for line in TABLE.read_text(encoding="utf-8").splitlines()]
    apis = [row[0] for row in rows if row[-1] == "held-out"][:: options.every]
    suite = ["--tests", options.tests] if options.tests else []
    timed("-m", "drynpu", "verify", "torch.is_tensor", *suite, "--max-tests", "0")  # builds the device and the index
    with tempfile.TemporaryDirectory() as folder:
        times = [timed("-m", "drynpu", "verify", api, *suite, "--emit-test", folder) for api in apis]
    importing = statistics.median(timed("-c", "import torch")[0] for _ in range(3))
    wall, cpu = (statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"verify of {len(apis)} APIs, one at a time, {'with' if suite else 'without'} a suite, {os.cpu_count()} cores"
    )
    print(f"{'median, seconds':40}{wall:8.1f}{LIMIT:8}{'  MISSED' * (wall > LIMIT)}")
    print(f"{'median, CPU seconds':40}{cpu:8.1f}")
    print(f"{'median over `import torch`':40}{wall / importing:8.1f}")
    print(f"{'slowest, seconds':40}{max(times)[0]:8.1f}")
    sys.exit(wall > LIMIT)


if __name__ == "__main__":
    main()
