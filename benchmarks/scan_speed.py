"""`drynpu scan` of transformers, or of a folder that is given, against ast.parse alone of the same files."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

LIMIT = 2
PARSE = """
import ast, pathlib, sys
for file in pathlib.Path(sys.argv[1]).rglob("*.py"):
    ast.parse(file.read_bytes())
"""


def cost(*command):
    """CPU seconds and MiB."""
    process = subprocess.Popen([sys.executable, "-W", "ignore", *command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    folder = sys.argv[1] if sys.argv[1:] else Path(find_spec("transformers").origin).parent
    (parsing, _), (scanning, memory) = cost("-c", PARSE, folder), cost("-m", "drynpu", "scan", folder)
    ratio = scanning / parsing
    print(f"scan: {scanning:.1f} CPU seconds and {memory:.0f} MiB; ast.parse alone: {parsing:.1f}")
    print(f"ratio {ratio:.2f}, limit {LIMIT}{'  MISSED' * (ratio > LIMIT)}")
    sys.exit(ratio > LIMIT)


if __name__ == "__main__":
    main()
