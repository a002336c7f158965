"""Checkpoints of release 0.1.0 still open, and new ones name nothing that a card's machine lacks."""

import importlib
import io
import pickle
import sys
from pathlib import Path

import pytest
import torch

import torch_npu
from drynpu.device import MOVED
from helpers import assert_same, dry_run, python
from whole_objects import whole_objects

FOLDER = Path(__file__).with_name("old_checkpoints")


def check(loaded):
    fresh = whole_objects()
    assert {name: type(value) for name, value in loaded.items()} == {name: type(value) for name, value in fresh.items()}
    assert [loaded[name] for name in ("format", "math", "activity", "functions")] == [
        fresh[name] for name in ("format", "math", "activity", "functions")
    ]
    assert loaded["scaler"].state_dict() == fresh["scaler"].state_dict()
    weights = []
    for optimizer in (loaded["optimizer"], fresh["optimizer"]):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = torch.full_like(weight, -3)
        optimizer.step()
        weights.append(weight.detach())
    assert_same(weights[0], weights[1].cpu())


def test_an_old_checkpoint_opens_whole():
    check(torch.load(FOLDER / "objects.pt", weights_only=False))


def test_an_old_name_is_as_safe_as_the_new():
    with pytest.raises(pickle.UnpicklingError):
        torch.load(FOLDER / "format.pt")
    with torch.serialization.safe_globals([torch_npu.Format]):
        assert torch.load(FOLDER / "format.pt") is torch_npu.Format.FRACTAL_NZ


def test_an_old_checkpoint_needs_no_device():
    assert (
        python(f"import torch; print(torch.load({str(FOLDER / 'format.pt')!r}, weights_only=False))").stdout
        == "FRACTAL_NZ\n"
    )


def test_an_old_pickle_opens_before_torch_is_imported():
    name = b"cdrynpu.device.ops.optimizers\nNpuFusedAdamW\n."
    assert dry_run(f"import pickle; print(pickle.loads({name!r}).__name__)").stdout == "NpuFusedAdamW\n"


def test_a_new_checkpoint_names_the_vendors_modules():
    torch.save(whole_objects(), file := io.BytesIO())
    assert b"drynpu" not in file.getvalue()
    check(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def test_every_old_name_is_found_and_nothing_else():
    for old in MOVED:
        module, _, name = old.rpartition(".")
        assert getattr(sys.modules[module], name).__name__ == name
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("drynpu.device.boot")
    assert not hasattr(sys.modules["drynpu.device.ops.formats"], "torch")
