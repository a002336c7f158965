"""What a program finds outside torch. Each reader here takes the output apart as a framework does."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from drynpu.consistency.environments import Environment
from drynpu.machine import acl, folders
from helpers import DRYNPU, PLAIN_ENVIRONMENT, dry_run, python, run

LOOK = """
import acl, json, os, subprocess, sys
info = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, check=True).stdout
print(json.dumps([acl.rt.get_device_count(), acl.get_soc_name(), os.environ["ASCEND_HOME_PATH"], info]))
assert "torch" not in sys.modules
"""


def smi(*words, status=0, **machine):
    env = {f"DRYNPU_{name.upper()}": value for name, value in {"devices": 2, **machine}.items()}
    return run(folders.commands() / "npu-smi", *words, env=env, status=status)


def fields(text):
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())}


def memory(info):
    return [tuple(map(int, pair)) for pair in re.findall(r"0 +/ 0 +(\d+) */ (\d+)", info)]


def test_nothing_is_there_unless_asked_for():
    python("""
        import importlib.util, os, shutil, drynpu
        assert not (shutil.which("npu-smi") or importlib.util.find_spec("acl") or os.getenv("ASCEND_HOME_PATH"))
    """)


def test_each_way_in_gives_the_machine(tmp_path):
    (tmp_path / "test_it.py").write_text(f"def test_it():\n    exec({LOOK!r})")
    under_pytest = run(sys.executable, "-m", "pytest", "-s", "--drynpu", "--drynpu-devices=3", cwd=tmp_path)
    activated = python(f"import drynpu; drynpu.activate(devices=3){LOOK}")
    for done in (dry_run(LOOK, "--devices", "3"), under_pytest, activated):
        count, name, home, info = json.loads(re.search(r"\[\[.*", done.stdout)[0])
        assert (count, name, memory(info)) == ([3, 0], "Ascend910B3", [(0, 62420)] * 3)
        assert "simulated" in info and Path(home).is_dir()


def test_a_nested_run_gets_its_own_machine():
    inner = [*DRYNPU, "run", "--devices", "1", "--chip", "910B4", "--memory", "8G", "npu-smi", "info"]
    info = run(*DRYNPU, "run", "--devices", "4", *inner).stdout
    assert memory(info) == [(0, 8192)] and re.findall(r"^\| \d+ +(\S+) +\| OK", info, re.M) == ["910B4"]
    assert len({len(line) for line in info.splitlines()[:-1]}) == 1
    path = run(*DRYNPU, "run", *DRYNPU, "run", "printenv", "PATH").stdout.strip().split(os.pathsep)
    assert path[1:] == PLAIN_ENVIRONMENT["PATH"].split(os.pathsep)


def test_a_child_with_a_bare_environment_sees_the_same_cards():
    bare = "env -i PYTHONPATH=$PYTHONPATH $(command -v npu-smi) info -l"
    assert fields(run(*DRYNPU, "run", "--devices", "3", "sh", "-c", bare).stdout)["Total Count"] == "3"


@pytest.mark.parametrize("way", ["run"])
def test_the_memory_of_live_processes_is_shown(way):
    program = """
import json, os, subprocess, torch
def info():
    return subprocess.run(["npu-smi", "info"], capture_output=True, text=True, check=True).stdout
x = torch.empty(99 << 20, dtype=torch.uint8, device="npu:0")
held = info()
del x
torch.npu.empty_cache()
print(json.dumps([os.getpid(), held, info()]))
"""
    env = {"DRYNPU_DEVICES": 2, "ASCEND_RT_VISIBLE_DEVICES": 1}
    if way == "run":
        done = run(*DRYNPU, "run", "sh", "-c", '"$0" -c "$1" && npu-smi info', sys.executable, program, env=env)
        assert done.stdout.partition("\n")[2].count("No running processes") == 2
    else:
        done = python(f"import drynpu; drynpu.activate(){program}", env=env)
    pid, held, freed = json.loads(done.stdout.partition("\n")[0])
    assert (memory(held), memory(freed)) == ([(0, 62420), (100, 62420)], [(0, 62420)] * 2)
    assert re.search(rf"^\| 1 +0 +\| {pid} +\| \S+ +\| 100 ", held, re.M)


def test_the_forms_that_frameworks_parse():
    assert fields(smi("info", "-l").stdout)["Total Count"] == "2"
    board = fields(smi("info", "-t", "board", "-i", "1").stdout)
    assert re.match(r"\d+\.\d+", board["Software Version"]) and "Chip Name" not in board
    chip = fields(smi("info", "-t", "board", "-i", "0", "-c", "0").stdout)
    assert chip["Chip Type"] + chip["Chip Name"] == "Ascend910B3" and "NPU Name" not in chip
    assert fields(smi("info", "-i", "1", "-t", "health").stdout)["Health"] == "OK"
    assert fields(smi("info", "-t", "memory", "-i", "0", memory="8G").stdout)["HBM Capacity(MB)"] == "8192"
    assert fields(smi("info", "-t", "usages", "-i", "0").stdout)["HBM Usage Rate(%)"] == "0"
    header, *rows = smi("info", "-m").stdout.splitlines()
    assert re.split(r"\s{2,}", header.strip()) == ["NPU ID", "Chip ID", "Chip Logic ID", "Chip Name"]
    assert ["".join(row.split()[:3]) for row in rows] == ["000", "01-", "101", "11-"]
    assert "NPU1       HCCS       X\n" in smi("info", "-t", "topo").stdout


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("info -t board -i 2", "Invalid card id 2"),
        ("info -t board -i 0 -c 1", "Invalid chip id 1"),
        ("info -t board", "Give -i"),
        ("info -t ecc -i 0", "'ecc'"),
        ("info -i 0", "go with -t"),
        ("set -t reset", "'set'"),
        ("", "give a command"),
    ],
)
def test_other_forms_are_refused_by_name(words, saying):
    done = smi(*words.split(), status=2)
    assert saying in done.stderr and "simulated" in done.stderr and not done.stdout


def test_the_toolkit_gives_torchs_version_of_cann():
    import torch

    info = Path(os.environ["ASCEND_HOME_PATH"], f"{platform.machine()}-linux", "ascend_toolkit_install.info")
    assert next(line for line in info.read_text().splitlines() if "version" in line) == f"version={torch.version.cann}"


def test_a_users_toolkit_is_kept():
    assert run(*DRYNPU, "run", "printenv", "ASCEND_HOME_PATH", env={"ASCEND_HOME_PATH": "/mine"}).stdout == "/mine\n"


def test_host_code_links_against_the_toolkit(tmp_path):
    (tmp_path / "a.c").write_text("int answer() { return 42; }")
    libraries = [f"-L{os.environ['ASCEND_HOME_PATH']}/lib64", "-lascendcl", "-ltorch_npu"]
    subprocess.run(["cc", "-shared", "-fPIC", "a.c", *libraries, "-o", "a.so"], cwd=tmp_path, check=True)
    assert (tmp_path / "a.so").exists()


def test_a_folder_is_mended_and_needs_no_writable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRYNPU_CACHE_DIR", str(tmp_path / "缓存 it's"))
    shutil.rmtree(folders.toolkit("9.0.0") / "opp")
    assert (folders.toolkit("9.0.0") / "opp/version.info").read_text() == "Version=9.0.0\n"
    (tmp_path / "file").touch()
    monkeypatch.setenv("DRYNPU_CACHE_DIR", str(tmp_path / "file/cache"))
    assert "version" in smi("-v").stdout


@pytest.mark.parametrize(
    ("visible", "count"), [("", 0), ("1", 1), ("0,1", 2), ("1,0", 0), ("0,5,1", 1), ("0,,1", 1), ("0, 1", 1), ("x", 0)]
)
def test_acl_counts_the_visible_cards(visible, count, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert acl.get_device_count() == (count, 0)


def test_acl_refuses_the_rest_by_name():
    import acl
    from acl.rt import memcpy

    assert acl.init() == acl.finalize() == 0
    with pytest.raises(AttributeError, match="acl.rt.malloc is not implemented in drynpu"):
        acl.rt.malloc(8, 0)
    with pytest.raises(NotImplementedError, match="acl.rt.memcpy"):
        memcpy(0, 0, 0, 0, 0)
    with pytest.raises(NotImplementedError, match="configuration file"):
        acl.init("acl.json")


def test_a_projects_own_acl_is_kept_and_canns_is_not(tmp_path):
    (tmp_path / "acl").mkdir()
    (tmp_path / "acl/__init__.py").write_text("from acl.rt import ROLES")
    (tmp_path / "acl/rt.py").write_text("ROLES = 'admin'")
    assert dry_run("import acl; print(acl.ROLES)", env={"PYTHONPATH": tmp_path}).stdout == "admin\n"
    (tmp_path / "acl/acl.so").touch()
    assert dry_run("import acl; print(acl.get_soc_name())", env={"PYTHONPATH": tmp_path}).stdout == "Ascend910B3\n"


@pytest.mark.parametrize("mode", ["card", "cpu"])
def test_verification_does_not_inherit_the_machine(mode):
    variables = Environment(sys.executable, mode)._variables()
    assert shutil.which("npu-smi") and not shutil.which("npu-smi", path=variables["PATH"])
    assert "ASCEND_HOME_PATH" not in variables
    assert Environment(sys.executable).with_device().mode == "dry-run"
