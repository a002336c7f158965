import json
import re

RECIPE = """model.path=dense engine.strategy=fsdp2 data.train_files=talks.parquet data.train_batch_size=8
data.num_workers=0 optim.lr=1e-3 trainer.total_epochs=6 trainer.logger=[console]"""


def test_the_sft_trainer_on_two_ranks(framework):
    on_cpu = json.loads(framework.on_cpu("python", "@train_plainly.py", framework.tiny_model("dense")).stdout)
    done = framework.on_npu(*framework.torchrun(2), "-m", "verl.trainer.sft_trainer", *RECIPE.split(), devices=2)
    on_npu = [float(loss) for loss in re.findall(r"train/loss:([\d.]+)", done.stdout)]
    framework.assert_losses_match("verl, FSDP2, bfloat16", on_npu, on_cpu, 3e-2)
    assert len(list(framework.folder.rglob("model_world_size_2_rank_*.pt"))) == 2


def test_it_reads_the_chip_the_driver_and_cann(framework):
    ask = "from verl.utils.device import get_npu_versions; chip, *more = get_npu_versions(); print(chip.name, *more)"
    machine = ["--chip", "910_9392", "--devices", 4, "--torch-npu", "2.9.0"]
    assert framework.on_cpu("drynpu", "run", *machine, "python", "-c", ask).stdout.endswith("A3 26.0.rc2 8.5.0\n")
