import os
import subprocess
import sys
import textwrap
from pathlib import Path

from drynpu.cache import cache_folder
from drynpu.machine.folders import withdraw

ROOT = Path(__file__).parents[1]
DRYNPU = [sys.executable, "-m", "drynpu"]
PLAIN_ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("DRYNPU_", "PYTEST_", "PYTHONPATH"))},
    "DRYNPU_CACHE_DIR": str(cache_folder()),
}
withdraw(PLAIN_ENVIRONMENT)  # a worker of xdist starts activated


def run(*command, env=None, status=0, timeout=600, **options):
    """Runs a command as a user would, with nothing activated, and checks its exit status."""
    done = subprocess.run(
        [str(word) for word in command],
        env={**PLAIN_ENVIRONMENT, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert status is None or done.returncode == status, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def python(program, **options):
    return run(sys.executable, "-c", textwrap.dedent(program), **options)


def dry_run(program, *flags, **options):
    return run(*DRYNPU, "run", *flags, sys.executable, "-c", textwrap.dedent(program), **options)


def assert_same(on_npu, on_cpu, **tolerance):
    """The result was computed on the device, and is the CPU's."""
    import torch

    assert on_npu.device.type == "npu"
    torch.testing.assert_close(on_npu.cpu(), on_cpu, **tolerance)
