"""A shapes-only run never overwrites, removes or hides a real checkpoint."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from drynpu.guard import copies
from drynpu.guard.checkpoints import find_guarded
from helpers import ROOT
from shapes.savers import WAYS

HERE = Path(__file__).parent


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("when", ["after-a-step", pytest.param("at-once", marks=pytest.mark.slow)])
def test_no_way_to_save_changes_the_folder(dry, tmp_path, when):
    for folder in (tmp_path / name for name in WAYS):
        (folder / "checkpoint-1").mkdir(parents=True)
        torch.save(torch.ones(8), folder / "last.pt")
        (folder / "link").symlink_to("last.pt")
        for name in ("weights", "latest", "train.log", "checkpoint-1/config.json", "checkpoint-1/model.safetensors"):
            (folder / name).write_text("real")
    expected = {**contents(tmp_path), "logs/train.log": b"loss 1"}
    done = dry("--shapes-only", HERE / "savers.py", when, cwd=tmp_path)
    found = contents(tmp_path)
    # Before any training, what holds nothing hollow is true.
    true = ["small", "rename"] if when == "at-once" else []
    for name in ["small/next", "rename/next.pt"][: len(true)]:
        del found[name]
    assert found == expected
    assert done.stdout.splitlines() == [*true, "other-python", "shell", "logs"]
    assert done.report["stopped"]["file"].endswith("savers.py")
    messages = {finding["rule"]: finding["message"] for finding in done.report["findings"]}
    assert "command-skipped" in messages
    copy = Path(messages["file-set-aside"].rpartition(" ")[2])
    assert copy.name == "train.log" and copy.read_text() == "real"
    shutil.rmtree(str(copy).removesuffix(str(tmp_path / "logs/train.log")))


def test_results_too_large_to_set_aside_stop_the_job(dry, tmp_path):
    (tmp_path / "predictions.jsonl").write_text("real")
    os.truncate(tmp_path / "predictions.jsonl", copies.MOST_BYTES + 1)
    program = "open('predictions.jsonl', 'a'); print('appends'); open('predictions.jsonl', 'w')"
    done = dry("--shapes-only", sys.executable, "-c", program, cwd=tmp_path)
    assert done.stdout == "appends\n" and "no copy could be set aside" in done.stderr
    assert (tmp_path / "predictions.jsonl").stat().st_size == copies.MOST_BYTES + 1


TRAINER = """
import sys, torch, transformers as hf
model = hf.LlamaForCausalLM(hf.LlamaConfig(hidden_size=128, intermediate_size=128, num_hidden_layers=1, vocab_size=256))
arguments = hf.TrainingArguments("out", max_steps=int(sys.argv[1]), save_steps=int(sys.argv[2]), save_total_limit=1)
data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 64
hf.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=bool(sys.argv[3:]))
"""


@pytest.mark.slow
def test_the_trainer_keeps_its_checkpoints(dry, tmp_path):
    dry(sys.executable, "-c", TRAINER, 2, 2, cwd=tmp_path)
    before = contents(tmp_path)
    assert "out/checkpoint-2/model.safetensors" in before
    for words, steps in (((6, 2), 2), ((6, 3), 3), ((6, 2, "resume"), 2)):
        report = dry("--shapes-only", sys.executable, "-c", TRAINER, *words, cwd=tmp_path).report
        assert contents(tmp_path) == before
        assert (report["stopped"]["steps"], report["fit"]["verdict"]) == (steps, "fits")


@pytest.mark.slow
def test_every_rank_stops_when_the_first_would_save(dry, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('hccl'); torch.npu.set_device(dist.get_rank()); x = torch.ones(2**16, device='npu')\n"
        "dist.get_rank() or torch.save(x, 'x.pt')\n"
        "dist.all_reduce(x); print('went on')\n"
    )
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = dry("--shapes-only", "--devices=2", *torchrun, "train.py", cwd=tmp_path)
    assert not done.report["findings"] and "went on" not in done.stdout and not (tmp_path / "x.pt").exists()


@pytest.mark.slow
def test_a_stop_before_training_gives_no_verdict_and_a_page(dry, tmp_path):
    (tmp_path / "last.pt").write_text("real")
    program = "import torch; torch.ones(2**20, device='npu'); open('last.pt', 'wb')"
    done = dry("--shapes-only", "--report=page.html", sys.executable, "-c", program, cwd=tmp_path)
    assert (tmp_path / "last.pt").read_text() == "real" and done.report["fit"]["verdict"] == "unknown"
    assert f"before overwriting {tmp_path / 'last.pt'}" in done.stderr
    assert "tested no value" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("name", "is_guarded"),
    [
        ("ckpt.PT", True), ("model.pth.tar", True), ("state", True), ("data.db", True), ("latest.txt", True),
        ("global_step5/notes.txt", True), ("model/config.json", True), ("train.log", False), ("results.json", False),
        ("model/loss.png", False), ("model.safetensors.lock", False), ("__pycache__/x.pyc", False),
    ],
)  # fmt: skip
def test_which_files_are_guarded(tmp_path, name, is_guarded):
    for path in (tmp_path / "model/model.safetensors", tmp_path / name):
        path.parent.mkdir(exist_ok=True)
        path.write_text("real")
    assert bool(find_guarded(str(tmp_path / name))) == is_guarded
    assert find_guarded(str(tmp_path)) and not find_guarded(str(ROOT / "pyproject.toml"))
