"""Starting a rank costs seconds, so a program holds many checks. Every rank runs each `check_*` function in turn."""

import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(os.environ["TEST_FOLDER"])
TIMEOUT = timedelta(seconds=90)


def same(on_npu, expected, **tolerance):
    assert on_npu.device == torch.device("npu", torch.npu.current_device())
    torch.testing.assert_close(on_npu.detach().cpu(), torch.as_tensor(expected, dtype=on_npu.dtype), **tolerance)


def main(namespace, backend="hccl"):
    """Arguments name the checks to run; the default is all."""
    warnings.filterwarnings("ignore", "barrier|.*deprecated")
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend, timeout=TIMEOUT)
    for name in sys.argv[1:] or [name for name in namespace if name.startswith("check_")]:
        torch.manual_seed(0)
        namespace[name]()
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {RANK} passed every check\n", end="", flush=True)
