"""The fine-tune example, offline and so on its small random model. `make test-models` runs it on distilgpt2."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from helpers import DRYNPU, ROOT, run

EXAMPLE = ROOT / "examples/finetune.py"
DOWNLOAD = bool(os.environ.get("TEST_WITH_MODELS"))


def run_example(launcher, folder, *arguments):
    env = {} if DOWNLOAD else {"HF_HUB_OFFLINE": 1, "HF_HOME": folder / "hub"}
    output = run(*launcher, "run", shutil.copy(EXAMPLE, folder), *arguments, env=env, cwd=folder).stdout
    assert ("training a small random model" in output) != DOWNLOAD
    assert "Training on npu:0" in output and "The loss fell, and the resumed run reproduced it." in output


def test_the_example_is_an_ordinary_script():
    assert "npu" not in EXAMPLE.read_text().replace("input", "")


@pytest.mark.parametrize(
    "precision", [pytest.param("fp32", marks=pytest.mark.slow), pytest.param("bf16", marks=pytest.mark.slow), "fp16"]
)
def test_it_trains_and_resumes(precision, tmp_path):
    run_example(DRYNPU, tmp_path, "--precision", precision)


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT)
    return next(folder.glob("drynpu-*.whl"))


def git_url(folder):
    # A repository of its own, so that uncommitted work is tested too.
    ignored = shutil.ignore_patterns(".git", ".venv", "build", ".*_cache", "__pycache__")
    copy = shutil.copytree(ROOT, folder / "repository", ignore=ignored)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
        run("git", *command, cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.slow)])
def test_installed_outside_the_checkout(source, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").stdout.strip())
    # Borrows torch and the rest. A path in a .pth file does not bring the editable drynpu's own .pth with it.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source(tmp_path))
    assert run(python, "-c", "import drynpu; print(drynpu.__file__)", cwd=tmp_path).stdout.startswith(str(site))
    assert not list(site.glob("torch_npu*"))
    run_example([tmp_path / "env/bin/drynpu"], tmp_path, "--steps", 6)


@pytest.mark.slow
def test_without_its_cure_the_example_meets_the_cards_error_in_fp16(tmp_path):
    script = tmp_path / "finetune.py"
    script.write_text((ROOT / "examples/finetune.py").read_text().replace('"adamw_torch"', '"adamw_torch_fused"'))
    done = run(*DRYNPU, "run", script, "--model", tmp_path, "--precision", "fp16", status=1)
    assert "unexpected keyword argument 'grad_scaler'" in done.stderr and 'optim="adamw_torch"' in done.stderr
