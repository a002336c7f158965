from pathlib import Path

import safetensors.torch
import torch

from helpers import ROOT
from sweeps import WHOLE


def test_inside_a_shapes_only_run(dry, tmp_path):
    state = {"small": torch.tensor([1.0, 2, 3]), "large": torch.ones(256, 256).bfloat16(), "ids": torch.arange(20_000)}
    for name in ("zip", "mapped", "buffered", "to-card", "legacy"):
        torch.save(state, tmp_path / f"{name}.pt", _use_new_zipfile_serialization=name != "legacy")
    for name in ("model", "to-card"):
        safetensors.torch.save_file(state, tmp_path / f"{name}.safetensors")
    pytest = "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "-c", ROOT / "pyproject.toml"
    chosen = () if WHOLE else ("-k", "not compiled and not level")
    done = dry("--shapes-only", *pytest, *chosen, Path(__file__).with_name("inside.py"), cwd=tmp_path, timeout=1800)
    assert " passed" in done.stdout
    assert [finding["count"] for finding in done.report["findings"] if finding["rule"] == "hollow-value"] == [1]
    assert "drynpu: shapes only, so no value was tested" in done.stderr
