import json
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks.py")
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def peaks(done):
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"')))


def test_the_last_of_4096_ranks_runs_alone(dry):
    done = dry("--as-rank=4095/4096", RANKS, "collectives", "fsdp2", "ddp")
    assert all(peaks(done)[name] > 0 for name in ("fsdp2", "ddp"))
    assert done.report["shapes_only"] and done.report["as_rank"] == [4095, 4096]
    (use,) = done.report["memory"]
    assert use["card"] == 7 and use["parts"]["collectives"] > use["parts"]["parameters"] > 0
    assumed = [finding["message"].split()[0] for finding in done.report["findings"] if finding["rule"] == "assumption"]
    assert assumed == ["broadcast_object_list", "recv"]


@pytest.mark.slow
def test_torchrun_starts_that_rank_alone(dry, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch.distributed as dist\n"
        "dist.init_process_group('hccl'); print(dist.get_rank(), dist.get_world_size(), *sys.argv[1:]); sys.exit(3)\n"
    )
    assert dry("--as-rank=9/16", *TORCHRUN, "job.py", "word", cwd=tmp_path, status=3).stdout == "9 16 word\n"


@pytest.mark.slow
def test_a_rank_alone_has_the_peak_that_it_has_with_the_other(dry):
    job = RANKS, "ddp", "fsdp", "fsdp2", "tensor_parallel"
    real, alone = dry("--devices=2", *TORCHRUN, *job), dry("--as-rank=1/2", *job)
    print(peaks(real), peaks(alone))
    assert peaks(alone) == pytest.approx(peaks(real), rel=0.02)
