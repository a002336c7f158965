"""The audit's time and memory: cold, warm, and on ten times the files. It reads a made-up suite, or --tests DIR."""

import argparse
import ast
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

FIRST = ["torch.utils.checkpoint.detach_variable"]
# Warm runs ask what the cold one did not, each alone. The first has the most namesakes in PyTorch's suite.
LATER = ["torch.QUInt4x2Storage.dtype", "torch.package.PackageExporter.close", "torch.add", "torch.nn.Linear"]
TEST = """
    def test_{n}(self, device):
        x = torch.randn({n}, 4, device=device, requires_grad=True)
        layer = torch.nn.Linear(4, {n})
        for scale in (1, 2):
            y = torch.add(layer(x), scale).sum(dim=0)
            self.assertEqual(y.shape, ({n},))
        with self.assertRaisesRegex(RuntimeError, "size"):
            x.view({n}, -1, 3)
"""


def made_up_suite(folder):
    """As many files and lines as PyTorch's."""
    folder.mkdir()
    for file in range(1125):
        tests = "".join(TEST.format(n=file + n) for n in range(78))
        (folder / f"test_{file}.py").write_text(f"import torch\n\nclass TestMadeUp:{tests}")
    return folder


def every_tenth(files, suite, folder):
    for file in files[::10]:
        copy = folder / file.relative_to(suite)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes())
    return folder


def parse_seconds(files):
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for file in files:
            ast.parse(file.read_bytes())
    return time.process_time() - start


def audit(apis, suite, cache):
    """Wall seconds, CPU seconds of all its processes, and the largest one's MiB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "drynpu", "audit", *apis, "--tests", str(suite)]
    environment = {**os.environ, "DRYNPU_CACHE_DIR": str(cache)}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        suite = options.tests or made_up_suite(scratch / "suite")
        files = sorted(suite.rglob("*.py"))
        tenth = audit(FIRST, every_tenth(files, suite, scratch / "tenth"), scratch / "tenth-cache")
        cold = audit(FIRST, suite, scratch / "cache")
        repeated = audit(FIRST, suite, scratch / "cache")
        warm = max(audit([api], suite, scratch / "cache") for api in LATER)
        parsing = parse_seconds(files)

    rows = {
        "cold, seconds": (cold[0], 60),
        "cold, CPU seconds": (cold[1], None),
        "cold, CPU over ast.parse alone": (cold[1] / parsing, None),
        "cold, MiB of the largest process": (cold[2], 2048 / 5),  # there are at most five
        "warm, the same API, seconds": (repeated[0], 5),
        "warm, the slowest new API, seconds": (warm[0], 5),
        "warm, the slowest new API, CPU seconds": (warm[1], None),
        "all files over a tenth, CPU": (cold[1] / tenth[1], 10),
    }
    print(f"audit of {len(files)} files, {os.cpu_count()} cores")
    missed = [name for name, (value, limit) in rows.items() if limit and value > limit]
    for name, (value, limit) in rows.items():
        print(f"{name:40}{value:8.1f}{f'{limit:8.0f}' if limit else ''}{'  MISSED' * (name in missed)}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
