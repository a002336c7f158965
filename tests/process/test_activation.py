import sys

import pytest

import drynpu
from drynpu import activation
from helpers import DRYNPU, dry_run, python, run

USE = "x = torch.ones(2, device='npu', requires_grad=True); (x * 2).sum().backward(); print(x.grad)"
RESULT = "tensor([2., 2.], device='npu:0')\n"


def test_installed_but_not_asked_for_changes_nothing():
    python("""
        import importlib.util, os, sys
        before = dict(os.environ), list(sys.path)
        import drynpu
        assert "torch" not in sys.modules and before == (dict(os.environ), sys.path)
        import torch
        assert not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is None
    """)


@pytest.mark.parametrize(
    "start",
    [
        "drynpu.activate(); import torch",
        "drynpu.activate(); import torch_npu, torch; drynpu.activate()",
        "import torch; drynpu.activate()",
        "import torch; torch.ones(1, requires_grad=True).sum().backward(); drynpu.activate()",
    ],
)
def test_activate_before_or_after_torch(start):
    assert python(f"import drynpu; {start}; {USE}").stdout == RESULT


def test_a_running_device_cannot_change():
    import torch_npu  # noqa: F401

    with pytest.raises(drynpu.DrynpuError, match="already running as 2 x Ascend910B3"):
        drynpu.activate(devices=3)


def test_a_real_card_is_refused_unless_forced(tmp_path, monkeypatch):
    (tmp_path / "davinci0").touch()
    monkeypatch.setattr(activation, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("DRYNPU_FORCE", "0")
    with pytest.raises(drynpu.DrynpuError, match="--force"):
        drynpu.activate()
    drynpu.activate(force=True)


def test_the_vendors_package_with_no_card_is_shadowed_and_said_once(tmp_path):
    for path, text in {
        "torch_npu/__init__.py": "raise ImportError('libhccl.so: cannot open shared object file')",
        "torch_npu-2.7.1.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch-npu\nVersion: 2.7.1\n",
        "torch_npu-2.7.1.dist-info/entry_points.txt": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
    }.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    env = {"PYTHONPATH": tmp_path}
    assert "libhccl" in python("import torch", env=env, status=1).stderr
    done = dry_run(f"import drynpu; drynpu.activate(); import torch; {USE}", env=env)
    assert done.stdout == RESULT and done.stderr.count("shadowing") == 1
    assert "shadows it" in run(*DRYNPU, "doctor", env=env).stdout


@pytest.mark.parametrize("workers", ["0", pytest.param("2", marks=pytest.mark.slow)])
def test_pytest_option(workers, tmp_path):
    (tmp_path / "conftest.py").write_text("import torch_npu")
    (tmp_path / "test_it.py").write_text("import torch\ndef test(): assert torch.ones(1).npu(2).device.index == 2")
    done = run(sys.executable, "-m", "pytest", "--drynpu", "--drynpu-devices=3", "-n", workers, cwd=tmp_path)
    assert "1 passed" in done.stdout and "simulating 3 x Ascend910B3" in done.stdout


def test_pytest_refuses_bad_settings(tmp_path):
    done = run(sys.executable, "-m", "pytest", "--drynpu", "--drynpu-chip=x", cwd=tmp_path, status=4)
    assert "unknown chip" in done.stderr and "Traceback" not in done.stderr
