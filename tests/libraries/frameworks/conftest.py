"""Each framework runs as a user starts it, in the environment that `make test-frameworks` has made for it."""

import json
import os
from pathlib import Path

import pytest

from helpers import PLAIN_ENVIRONMENT, ROOT, run

PROGRAMS = Path(__file__).with_name("programs")
# No variable here is about the card.
OFFLINE = {
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"], 1),
    **dict.fromkeys(["MASTER_ADDR", "VLLM_HOST_IP"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "disabled",
    "RAY_USAGE_STATS_ENABLED": 0,
}


class Framework:
    def __init__(self, name, folder):
        self.commands, self.folder = ROOT / "build/frameworks" / name / "bin", folder
        assert self.commands.is_dir(), f"run: make test-frameworks FRAMEWORKS={name}"
        caches = dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE", "VLLM_CACHE_ROOT"), folder / "cache")
        self.variables = {**OFFLINE, **caches, "TORCH_EXTENSIONS_DIR": self.commands.parent / "extensions"}
        self.variables["PATH"] = f"{self.commands}{os.pathsep}{PLAIN_ENVIRONMENT['PATH']}"
        self.variables["PYTHONDONTWRITEBYTECODE"] = ""  # uv compiles none, and these imports are large

    def on_cpu(self, *command, env=None, **options):
        """A word such as `@train.py` names one of the programs."""
        words = (PROGRAMS / word[1:] if str(word).startswith("@") else word for word in command)
        return run(*words, env={**self.variables, **(env or {})}, **{"cwd": self.folder, "timeout": 3000, **options})

    def on_npu(self, *command, devices=1, flags=(), **options):
        """Fails unless every card was used and nothing was refused."""
        report = self.folder / "report.json"
        done = self.on_cpu("drynpu", "run", "--devices", devices, "--report", report, *flags, *command, **options)
        self.report = json.loads(report.read_text())
        assert {use["card"] for use in self.report["memory"]} == set(range(devices)), done.stderr
        assert not [finding for finding in self.report["findings"] if finding["severity"] == "error"], done.stderr
        return done

    def torchrun(self, ranks):
        rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        return ["python", "-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", ranks]

    def tiny_model(self, kind):
        self.on_cpu("python", "@tiny_model.py", kind, self.folder / kind)
        return self.folder / kind

    def assert_losses_match(self, title, found, expected, tolerance):
        gap = max(abs(one - other) for one, other in zip(found, expected, strict=True))
        print(f"\n{title}: {len(found)} losses, from {found[0]:.4f} to {found[-1]:.4f}; the largest gap is {gap:.1e}")
        assert gap < tolerance and found[-1] < found[0] - 10 * tolerance, (found, expected)


@pytest.fixture(scope="module")
def framework(request, tmp_path_factory):
    name = request.path.stem.removeprefix("test_")
    return Framework(name, tmp_path_factory.mktemp(name))
